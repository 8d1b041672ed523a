"""Writes the PyTorch goldens beside this file: for each case a model file, and what PyTorch computes from it.

Run it with the Python that benches/peers/setup installs, and with benches/peers on PYTHONPATH.
"""

from __future__ import annotations

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch_gpt import Gpt, Shape
from train_torch import Muon

VOCAB, CONTEXT, BATCH = 11, 9, 3
CASES = {
    "default": Shape(
        2, 2, 16, CONTEXT, VOCAB, hidden=24, norm="rms", positions="rope", activation="swiglu", qk_norm=True
    ),
    "tiny": Shape(1, 3, 18, CONTEXT, VOCAB, hidden=20, epsilon=1e-2),
    "baby": Shape(1, 1, 12, CONTEXT, VOCAB, activation="relu", bias=True, head_bias=True, tied=False),
    "gpt2": Shape(2, 2, 12, CONTEXT, VOCAB, hidden=17, activation="gelu-tanh", qkv_bias=True, bias=True),
    "grouped": Shape(
        1, 4, 24, CONTEXT, VOCAB, kv_heads=2, hidden=10, positions="rope", rope_base=50, activation="swiglu", bias=True
    ),
    "no-mlp": Shape(2, 2, 10, CONTEXT, VOCAB, kv_heads=1, hidden=0, norm="rms", positions="none", head_bias=True),
    "bigram": Shape(0, 1, 8, CONTEXT, VOCAB, positions="none", tied=False),
}
# The same settings stand in tests/model/main.rs.
RATE, DECAY, CLIP, BETAS = 0.02, 0.3, 0.5, (0.9, 0.99)
RATE_FACTORS = [0.5, 1.0, 1.0, 0.55]  # Two steps of warm-up, then the cosine.


def description(shape: Shape) -> str:
    config = {name: value for name, value in vars(shape).items() if "dropout" not in name}
    config["kv_heads"] = shape.kv_heads or shape.heads
    config["hidden"] = 4 * shape.width if shape.hidden is None else shape.hidden
    tokenizer = {"kind": "char", "alphabet": [chr(ord("a") + index) for index in range(VOCAB)]}
    return json.dumps({"format_version": 1, "config": config, "tokenizer": tokenizer})


def trained(model: Gpt, batches: Tensor, use_muon: bool) -> Gpt:
    model = copy.deepcopy(model)
    muon = Muon(model, DECAY, torch.float64)
    rate, decay = (RATE / 4, DECAY / 3) if use_muon else (RATE, DECAY)
    groups = [
        {"params": [weight], "weight_decay": decay if weight.dim() == 2 else 0.0}
        for name, weight in model.named_parameters()
        if not (use_muon and name.startswith("blocks") and weight.dim() == 2)
    ]
    adamw = torch.optim.AdamW(groups, betas=BETAS)
    for windows, factor in zip(batches, RATE_FACTORS, strict=True):
        model.zero_grad()
        model.loss(windows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        for group in adamw.param_groups:
            group["lr"] = rate * factor
        adamw.step()
        if use_muon:
            muon.step(RATE * factor)
    return model


def write_case(name: str, shape: Shape) -> None:
    torch.manual_seed(0)
    model = Gpt(shape)
    with torch.no_grad():  # Gains and biases move too, so that each of them matters.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * weight.shape[-1] ** -0.5)
    folder = Path(__file__).parent
    save_file(dict(model.named_parameters()), folder / f"{name}.safetensors", {"gpt": description(shape)})

    model.double()
    batches = torch.randint(VOCAB, (len(RATE_FACTORS), BATCH, CONTEXT + 1))
    loss = model.loss(batches[0])
    loss.backward()
    expected = {"batches": batches, "logits": model(batches[0, :, :-1]), "loss": loss}
    expected |= {f"gradient.{key}": weight.grad for key, weight in model.named_parameters()}
    for optimizer in ["adamw", "muon"]:
        after = trained(model, batches, use_muon=optimizer == "muon")
        expected |= {f"{optimizer}.{key}": weight for key, weight in after.named_parameters()}
    save_file({key: value.detach().float() for key, value in expected.items()}, folder / f"{name}.expected.safetensors")


if __name__ == "__main__":
    for case in CASES.items():
        write_case(*case)
