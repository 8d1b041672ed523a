"""The reference recipe of docs/performance.md in PyTorch. Prints its whole-split losses as one JSON line."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from time_torch import WORKLOADS
from torch import Tensor
from torch_gpt import Gpt


def orthogonalize(update: Tensor, dtype: torch.dtype) -> Tensor:
    """Five Newton-Schulz steps toward the nearest orthogonal matrix, scaled up where it is tall."""
    outputs, inputs = update.shape
    x = (update.T if outputs > inputs else update).to(dtype)
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return (x.T if outputs > inputs else x).type_as(update) * max(1, outputs / inputs) ** 0.5


class Muon:
    """Updates the blocks' matrices; Q, K and V each on their own."""

    def __init__(self, model: Gpt, decay: float, dtype: torch.dtype) -> None:
        self.decay = decay
        self.dtype = dtype
        self.matrices = [
            (weight, torch.zeros_like(weight), block.qkv_widths if name == "qkv.weight" else len(weight))
            for block in model.blocks
            for name, weight in block.named_parameters()
            if weight.dim() == 2
        ]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for weight, momentum, parts in self.matrices:
            nesterov = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95)
            update = torch.cat([orthogonalize(part, self.dtype) for part in nesterov.split(parts)])
            weight.mul_(1 - rate * self.decay).sub_(update, alpha=rate)


def shuffled_windows(ids: Tensor, context: int) -> Iterator[Tensor]:
    """Each epoch visits every window once, from a fresh offset."""
    while True:
        windows = ids[int(torch.randint(context, ())) :].unfold(0, context + 1, context)
        yield from windows[torch.randperm(len(windows))]


@torch.no_grad()
def whole_split_loss(model: Gpt, ids: Tensor) -> float:
    context = model.shape.context
    windows = (ids[start : start + context + 1] for start in range(0, len(ids) - 1, context))
    return sum(model.loss(window[None]).item() * (len(window) - 1) for window in windows) / (len(ids) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="ASCII text of at most 65 distinct characters")
    parser.add_argument("--tokens", type=float, default=5e6)
    parser.add_argument("--lr", type=float, default=0.02)
    parser.add_argument("--decay", type=float, default=0.3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--f32", action="store_true", help="no bf16, which is slow on a CPU that lacks it")
    parser.add_argument("--save", type=Path, help="where to write the weights")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    _, ids = torch.unique(torch.tensor(list(args.corpus.read_bytes())), return_inverse=True)
    train, validation = ids.tensor_split([int(0.9 * len(ids))])
    shape, batch, _ = WORKLOADS["default"]
    model = Gpt(shape)
    muon = Muon(model, args.decay, torch.float32 if args.f32 else torch.bfloat16)
    gains = [weight for weight in model.parameters() if weight.dim() == 1]
    groups = [{"params": [model.tokens.weight], "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    windows, loss = shuffled_windows(train, shape.context), torch.compile(model.loss)
    steps, start = int(args.tokens / batch / shape.context), time.perf_counter()
    for step in range(steps):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=not args.f32):
            value = loss(torch.stack([next(windows) for _ in range(batch)]))
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        schedule = min((step + 1) / 50, 1, (1 - step / steps) / 0.8)
        for group in adamw.param_groups:
            group["lr"] = 0.005 * schedule
        adamw.step()
        muon.step(args.lr * schedule)
    seconds = round(time.perf_counter() - start)
    model.eval()
    losses = {"val_loss": whole_split_loss(model, validation), "train_loss": whole_split_loss(model, train[:100_000])}
    print(json.dumps({"tokens": args.tokens, "seed": args.seed, "seconds": seconds, **losses}))
    if args.save:
        torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
