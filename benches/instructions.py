"""Counts both programs' instructions under callgrind, and fails if a workload takes a tenth more than it did.

A lost inline or a scalar fallback shows here on any x86-64 machine, however busy. Valgrind has no AVX-512, so the
counts are AVX2's. Build with `cargo build`, which optimizes the kernels fully. After a deliberate change, `--record`
writes the new counts.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

from compare import output_of

ROOT = Path(__file__).parent.parent
RECORD = Path(__file__).with_suffix(".json")
MODEL = ROOT / "examples" / "shakespeare.safetensors"
TEXT = ROOT / "LICENSE-APACHE"
ALLOWANCE = 1.1


def workloads(programs: Path, folder: Path) -> dict[str, list[object]]:
    run, half = programs / "gpt-run", folder / "f16"
    output_of(run, "convert", MODEL, "--dtype", "f16", "--out", half)
    # Valgrind is very slow at fused multiply-adds, so all of these are small.
    (folder / "text").write_text(TEXT.read_text()[:700])
    files = ["--data", folder / "text", "--out", folder / "model", "--overwrite"]
    size = ["--layers", 1, "--heads", 2, "--width", 64, "--context", 32, "--batch", 4, "--steps", 4, "--eval-every", 4]
    train, prompt = [programs / "gpt-train", "--device", "cpu", *files, *size], "To be, or not to be. " * 4
    return {
        "training, the default block with Muon": train,
        "training, GPT-2's block with dropout": [*train, "--preset", "tiny"],
        "int8 prefill": [run, MODEL, prompt * 3, "--tokens", 1],
        "int8 decode": [run, MODEL, "A", "--tokens", 150, "--seed", 1],
        "f16 prefill": [run, half, prompt, "--tokens", 1],
        "f16 decode": [run, half, "A", "--tokens", 80, "--seed", 1],
    }


def instructions(command: list[object], folder: Path) -> int:
    counts = folder / "callgrind"
    output_of("valgrind", "--tool=callgrind", f"--callgrind-out-file={counts}", *command, "--threads", 1, "--isa=avx2")
    return sum(map(int, re.findall(r"^summary: (\d+)", counts.read_text(), re.MULTILINE)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default=ROOT / "target" / "debug")
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        counts = {name: instructions(command, folder) for name, command in workloads(args.programs, folder).items()}
    if args.record:
        RECORD.write_text(json.dumps(counts, indent=2) + "\n")
    recorded = json.loads(RECORD.read_text())
    for name, count in counts.items():
        print(f"{name:<40}{count:>15,}{count / recorded[name] - 1:>+8.1%}")
    if slower := [name for name, count in counts.items() if not 0 < count <= ALLOWANCE * recorded[name]]:
        sys.exit(f"more instructions than {RECORD.name} allows: {'; '.join(slower)}")


if __name__ == "__main__":
    main()
