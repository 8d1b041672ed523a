"""Times both programs beside their peers, in turns, and prints the medians and ratios as a Markdown table.

Build with `cargo build --release`, and run it with the Python that `peers/setup` installs.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

PEERS = Path(__file__).parent / "peers"
THREADS = 2
REFERENCE_TOKENS = 5_000_000
GPT2_VOCAB = 50_257

Record = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """Pairs are for a CPU and for a GPU."""

    batch: tuple[int, int]
    steps: tuple[int, int]
    prompt_tokens: int
    tokens: int


WORKLOADS = {
    "tiny": Workload((32, 32), (100, 2_000), 128, 128),
    "baby": Workload((16, 64), (12, 500), 256, 256),
    "gpt2": Workload((1, 32), (10, 100), 512, 128),
}


class Turn(NamedTuple):
    """The peer is 0 where there is none, and the limit, in the same unit, where it was not measured."""

    ours: float
    peer: float = 0
    limit: float = 0


def json_lines(text: str) -> list[Record]:
    return [json.loads(line) for line in text.splitlines()]


def output_of(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], check=False, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def flop_per_token(plan: Record, context: int, head_share: float = 1) -> float:
    """Of the forward pass's products. Attention's are those that the mask leaves."""
    config = plan["config"]
    width, hidden = config["width"], config["hidden"]
    qkv = width + 2 * width * config["kv_heads"] // config["heads"]
    block = width * (qkv + width + hidden * (3 if config["activation"] == "swiglu" else 2) + context)
    return float(2 * (config["layers"] * block + head_share * width * config["vocab"]))


class Comparison:
    """Each test takes one turn of ours and one of the peer's, and gives the figures of each of its rows."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder, self.on_gpu = args, folder, args.device != "cpu"
        # As many characters as GPT-2 has tokens give its shape with no download.
        ideographs = [chr(code) for code in [*range(0x4E00, 0xA000), *range(0x20000, 0x2A6D0)][:GPT2_VOCAB]]
        text = ideographs + random.Random(0).choices(ideographs, k=20_000)
        (folder / "ideographs.txt").write_text("".join(text), encoding="utf-8")
        if not self.on_gpu:
            output_of("cc", "-O2", f"-march={args.march}", PEERS / "limits.c", "-o", folder / "limits")

    def limit(self, what: object) -> float:
        """Of all the threads at once."""
        if self.on_gpu:
            return 0
        command = [str(self.folder / "limits"), str(what)]
        processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(THREADS)]
        return sum(float(process.communicate()[0]) for process in processes)

    def train(self, *flags: object) -> tuple[Record, Record]:
        """The plan and the outcome."""
        log = self.folder / "log.jsonl"
        files = ["--data", self.args.corpus, "--out", self.folder / "model", "--log", log, "--overwrite"]
        if "gpt2" in flags:
            files[1:2] = [self.folder / "ideographs.txt", "--tokenizer", "char"]
        output_of(self.args.programs / "gpt-train", *files, "--threads", THREADS, "--device", self.args.device, *flags)
        plan, *_, outcome = json_lines(log.read_text())
        return plan, outcome

    def training_limit(self, plan: Record) -> float:
        """In tokens a second."""
        peak = self.limit(plan["precision"])
        return peak / (3 * flop_per_token(plan, plan["config"]["context"]))

    def pytorch(self, workload: str) -> float:
        options = ["--threads", THREADS, "--seconds", 5, "--device", self.args.device, "--modes", *self.args.modes]
        lines = json_lines(output_of(sys.executable, PEERS / "time_torch.py", workload, *options))
        return float(lines[-1]["tokens_per_second"])

    def default(self, turn: int) -> dict[str, Turn]:
        started = time.perf_counter()
        plan, outcome = self.train("--seed", turn)
        seconds = time.perf_counter() - started
        tokens = plan["steps"] * plan["recipe"]["batch"] * plan["config"]["context"]
        rows = {"default run, validation loss": Turn(outcome["val_loss"])}
        if self.on_gpu:
            rows["default run, seconds of training"] = Turn(tokens / outcome["tokens_per_second"])
        peer = REFERENCE_TOKENS / self.pytorch("default")
        least = 0 if self.on_gpu else tokens / self.training_limit(plan)
        return {**rows, "default run, seconds": Turn(seconds, peer, least)}

    def training(self, name: str, _turn: int) -> dict[str, Turn]:
        batch, steps = WORKLOADS[name].batch[self.on_gpu], WORKLOADS[name].steps[self.on_gpu]
        flags = ["--batch", batch, "--steps", steps, "--eval-every", steps, "--val-fraction", 0.01]
        plan, outcome = self.train("--preset", name, *flags)
        turn = Turn(outcome["tokens_per_second"], self.pytorch(name), self.training_limit(plan))
        return {f"`{name}` training": turn}

    def baby_loss(self, turn: int) -> dict[str, Turn]:
        return {"`baby`, validation loss": Turn(self.train("--preset", "baby", "--seed", turn)[1]["val_loss"])}

    def inference(self, name: str, dtype: str, _turn: int) -> dict[str, Turn]:
        run, model, workload = self.args.programs / "gpt-run", self.folder / f"{name}-{dtype}", WORKLOADS[name]
        if not model.exists():
            self.train("--preset", name, "--steps", 0, "--batch", 1, "--val-fraction", 0.01)
            output_of(run, "convert", self.folder / "model", "--dtype", dtype, "--out", model)
        lengths = ["--prompt-tokens", workload.prompt_tokens, "--tokens", workload.tokens]
        ours = json.loads(output_of(run, "bench", model, *lengths, "--device", self.args.device, "--json"))
        peers = {"prefill": 0.0, "decode": 0.0}
        if not self.on_gpu:
            llama = ["--llama-bench", Path(sys.executable).parent / "llama-bench"]
            kind = "q8_0" if dtype == "int8" else dtype
            rows = json_lines(output_of(sys.executable, PEERS / "time_llama_cpp.py", name, kind, *llama))
            peers = {row["test"]: row["tokens_per_second"] for row in rows}

        info = json.loads(output_of(run, "info", model, "--json"))
        flop = flop_per_token(info, workload.prompt_tokens, head_share=1 / workload.prompt_tokens)
        weights = info["parameters"] * (1 if dtype == "int8" else 2)
        limits = {
            "prefill": self.limit("int8" if dtype == "int8" else "f32") / flop,
            "decode": self.limit(weights // THREADS) / weights,
        }
        return {
            f"`{name}` {dtype} {test}": Turn(ours[f"{test}_tokens_per_second"], peers[test], limits[test])
            for test in peers
        }

    def tests(self) -> dict[str, Callable[[int], dict[str, Turn]]]:
        tests: dict[str, Callable[[int], dict[str, Turn]]] = {"default": self.default}
        tests |= {f"{name}-training": partial(self.training, name) for name in WORKLOADS}
        for name in WORKLOADS:
            tests |= {f"{name}-{dtype}": partial(self.inference, name, dtype) for dtype in ["f16", "int8"]}
        return tests | ({"baby-loss": self.baby_loss} if self.on_gpu else {})


def print_rows(measure: Callable[[int], dict[str, Turn]], turns: int) -> None:
    results = []
    for turn in range(turns):
        results.append(measure(turn))
        print(results[-1], file=sys.stderr)
    for name in results[0]:
        middle = statistics.fmean if name.endswith("loss") else statistics.median
        ours, peer, limit = (middle([result[name][side] for result in results]) for side in range(3))
        power = -1 if name.endswith("seconds") else 1
        cells = [f"{figure:,.0f}" if figure >= 100 else f"{figure:.5g}" for figure in (ours, peer)]
        cells += [f"{(ours / peer) ** power:.2f}" if peer else "", f"{(ours / limit) ** power:.0%}" if limit else ""]
        print(f"| {name} | {cells[0]} | {cells[1] if peer else ''} | {cells[2]} | {cells[3]} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="Tiny Shakespeare")
    parser.add_argument("--tests", nargs="+", default=[""], help="those whose names hold one of these words")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--programs", type=Path, default=Path(__file__).parent.parent / "target" / "release")
    parser.add_argument("--march", default="native", help="what the limits are compiled for; haswell for AVX2")
    modes = ["eager-f32", "eager-bf16", "compiled-f32", "compiled-bf16"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes, help="PyTorch's; its fastest counts")
    args = parser.parse_args()
    print("| tokens a second, unless it says | ours | peer | times faster | share of the limit |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for name, test in Comparison(args, Path(folder)).tests().items():
            if any(word in name for word in args.tests):
                print_rows(test, args.turns)


if __name__ == "__main__":
    main()
