"""Time PyTorch's training step in each of its modes. Prints one JSON line a mode, the fastest last."""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
import time

import torch
from torch_gpt import Gpt, Shape

# The workloads of docs/performance.md: a shape, and the batch size on a CPU and on a GPU.
WORKLOADS = {
    "default": (
        Shape(4, 4, 128, 256, hidden=352, norm="rms", positions="rope", activation="swiglu", qk_norm=True),
        16,
        16,
    ),
    "tiny": (Shape(4, 4, 128, 128, dropout=0.1, embedding_dropout=0.1), 32, 32),
    "baby": (Shape(6, 6, 384, 256, activation="relu", bias=True, head_bias=True, tied=False, dropout=0.2), 16, 64),
    "gpt2": (Shape(12, 12, 768, 1024, vocab=50257, activation="gelu-tanh", qkv_bias=True, bias=True), 1, 32),
}
MODES = ["eager-f32", "eager-bf16", "compiled-f32", "compiled-bf16"]


def tokens_per_second(shape: Shape, batch: int, mode: str, device: str, seconds: float) -> float:
    """The median over forward, backward, clip and AdamW steps, after compilation and warm-up."""
    torch.compiler.reset()
    model = Gpt(shape).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    graphs = "reduce-overhead" if device == "cuda" else None
    loss = torch.compile(model.loss, mode=graphs) if mode.startswith("compiled") else model.loss
    steps_a_lap = 10 if device == "cuda" else 1

    def lap() -> float:
        windows = torch.randint(shape.vocab, (batch, shape.context + 1), device=device)
        start = time.perf_counter()
        for _ in range(steps_a_lap):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=mode.endswith("bf16")):
                value = loss(windows)
            value.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps_a_lap

    lap(), lap()
    laps: list[float] = []
    while len(laps) < 3 or sum(laps) * steps_a_lap < seconds:
        laps.append(lap())
    return batch * shape.context / statistics.median(laps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3.0)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_float32_matmul_precision("high" if args.device == "cuda" else "highest")
    shape, cpu_batch, gpu_batch = WORKLOADS[args.workload]
    batch = cpu_batch
    if args.device == "cuda":  # tensor cores want a round vocabulary, so PyTorch's users pad theirs
        shape, batch = dataclasses.replace(shape, vocab=-(-shape.vocab // 64) * 64), gpu_batch
    speeds = {mode: tokens_per_second(shape, batch, mode, args.device, args.seconds) for mode in args.modes}
    for mode, speed in sorted(speeds.items(), key=lambda pair: pair[1]):
        print(json.dumps({"workload": args.workload, "mode": mode, "batch": batch, "tokens_per_second": round(speed)}))


if __name__ == "__main__":
    main()
