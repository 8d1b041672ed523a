"""Times awkward shapes beside their round neighbours, and prints each one's FLOP rate as a share of the neighbour's.

Build with `cargo build --release`. It needs nothing but Python.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from compare import flop_per_token, json_lines, output_of

PROGRAMS = Path(__file__).parent.parent / "target" / "release"
# Enough steps to time, for a model of any size.
TRAINING_FLOP = 4e10


class Shape(NamedTuple):
    width: int = 128
    context: int = 128
    batch: int = 8


PAIRS = {
    "width 96": (Shape(width=96), Shape(width=128)),
    "width 200": (Shape(width=200), Shape(width=192)),
    "width 520": (Shape(width=520), Shape(width=512)),
    "context 100": (Shape(context=100), Shape(context=128)),
    "context 1,000": (Shape(context=1_000, batch=2), Shape(context=1_024, batch=2)),
    "batch 1": (Shape(batch=1), Shape(batch=2)),
    "batch 13": (Shape(batch=13), Shape(batch=16)),
}
COLUMNS = ["training", "f16 prefill", "f16 decode", "int8 prefill", "int8 decode"]


def flop_rates(shape: Shape, threads: int, corpus: Path, folder: Path, with_inference: bool) -> list[float]:
    """One for each of the columns that it measures."""
    model, log, run = folder / "model", folder / "log", PROGRAMS / "gpt-run"
    steps = max(3, round(TRAINING_FLOP / (120 * shape.width**2 * shape.context * shape.batch)))
    flags = [f"--{name}={value}" for name, value in {**shape._asdict(), "steps": steps, "eval-every": steps}.items()]
    files = ["--data", corpus, "--val-fraction", 0.001, "--out", model, "--log", log, "--overwrite"]
    machine = ["--device", "cpu", "--threads", threads]
    output_of(PROGRAMS / "gpt-train", *files, *flags, "--layers", 2, "--optimizer", "adamw", *machine)
    plan, *_, outcome = json_lines(log.read_text())
    flop = flop_per_token(plan, shape.context)
    rates = [3 * flop * outcome["tokens_per_second"]]
    for dtype in ["f16", "int8"] if with_inference else []:
        output_of(run, "convert", model, "--dtype", dtype, "--out", folder / dtype, "--overwrite")
        lengths = ["--prompt-tokens", shape.context, "--tokens", shape.context]
        speeds = json.loads(output_of(run, "bench", folder / dtype, *lengths, "--threads", threads, "--json"))
        rates += [flop * speeds[f"{test}_tokens_per_second"] for test in ["prefill", "decode"]]
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="Tiny Shakespeare")
    parser.add_argument("--turns", type=int, default=3, help="of which the best counts")
    parser.add_argument("--shapes", nargs="+", choices=PAIRS, default=list(PAIRS))
    args = parser.parse_args()
    print(f"| shape | threads | {' | '.join(COLUMNS)} |\n|{' --- |' * (2 + len(COLUMNS))}")
    with tempfile.TemporaryDirectory() as folder:
        for name, threads in ((name, threads) for name in args.shapes for threads in [1, 2]):
            turns = [
                [flop_rates(shape, threads, args.corpus, Path(folder), "batch" not in name) for shape in PAIRS[name]]
                for _ in range(args.turns)
            ]
            awkward, even = ([max(rates) for rates in zip(*side, strict=True)] for side in zip(*turns, strict=True))
            shares = [f"{ours / theirs:.0%}" for ours, theirs in zip(awkward, even, strict=True)]
            print(f"| {name} | {threads} | {' | '.join(shares + [''] * (len(COLUMNS) - len(shares)))} |", flush=True)


if __name__ == "__main__":
    main()
