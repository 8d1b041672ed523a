"""Trains a model of each family, exports it, and checks that transformers gives it the same loss and the same text.

gpt-train and gpt-run must be on the PATH. With --model, it checks that model instead.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

SMALL = "--steps 40 --context 64 --width 64 --layers 2"
FAMILIES = {
    "Qwen3ForCausalLM": SMALL,
    "LlamaForCausalLM": f"{SMALL} --qk-norm false --bias true --tied false --tokenizer bpe:400",
    "GPT2LMHeadModel": f"--preset tiny {SMALL} --batch 8 --warmup 5",
}
TOLERANCE = 0.003


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@torch.no_grad()
def check(model: Path, data: Path, folder: Path) -> str:
    """Returns the class that transformers loaded."""
    output_of("gpt-run", "convert", model, "--format", "hf", "--out", folder)
    theirs: Any = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens: Any = transformers.AutoTokenizer.from_pretrained(folder)
    text, context = data.read_text(), theirs.config.max_position_embeddings

    ids, total = torch.tensor(tokens(text, verbose=False).input_ids), 0.0
    for start in range(0, len(ids) - 1, context):
        window = ids[start : start + context + 1]
        total += float(
            torch.nn.functional.cross_entropy(theirs(window[None, :-1]).logits[0], window[1:], reduction="sum")
        )
    ours, again = (json.loads(output_of("gpt-train", "eval", it, "--data", data, "--json")) for it in (model, folder))
    loss = total / (len(ids) - 1)
    print(f"{type(theirs).__name__}: loss {loss:.6f} in transformers, {ours['loss']:.6f} here")
    assert abs(loss - ours["loss"]) < TOLERANCE and ours["tokens"] == len(ids) - 1 and again == ours

    prompt = text[:20].rstrip(" ")
    drawn = theirs.generate(**tokens(prompt, return_tensors="pt"), do_sample=False, max_new_tokens=40)[0]
    assert tokens.decode(drawn) + "\n" == output_of(
        "gpt-run", model, "--temperature", "0", "--tokens", "40", "--", prompt
    )
    return type(theirs).__name__


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a text file")
    parser.add_argument("--model", type=Path)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        if args.model:
            check(args.model, args.data, Path(temporary) / "exported")
            return
        for family, flags in FAMILIES.items():
            model = Path(temporary) / f"{family}.safetensors"
            output_of("gpt-train", "--data", args.data, "--out", model, *flags.split())
            assert check(model, args.data, Path(temporary) / family) == family


if __name__ == "__main__":
    main()
