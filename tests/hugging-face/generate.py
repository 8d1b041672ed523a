"""Writes tiny models with transformers beside this file, and what transformers computes from them and from real ones.

Run it with the Python that benches/peers/setup installs.
"""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

HERE = Path(__file__).parent
TEXT = """The lamps are lit, and we'll sail at 4:15; it's 2027, isn't it?\n\n    def rest(self):\n\t\treturn 1024
Привет, мир! Καλημέρα. 海は広い。今日は晴れ。 안녕하세요 नमस्ते दुनिया สวัสดี مرحبا ١٢٣ Ⅻ ½ café 🙂🙂 ====== aaaaaaaa\n"""
PROMPT = "The lamps are lit at 4:15. Привет, 海!"
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = """{% if messages[0].role != 'system' %}
<|im_start|>system\nBe brief.<|im_end|>
{% endif %}
{% for turn in messages %}
<|im_start|>{{ turn.role }}\n{{ turn.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""
REAL = ["openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
LOGITS_KEPT = 200


def tokenizer(splits_digits: bool) -> Tokenizer:
    learned = Tokenizer(models.BPE())
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    learned.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), words]) if splits_digits else words
    learned.decoder = decoders.ByteLevel()
    specials = SPECIALS if splits_digits else SPECIALS[:1]
    learned.train_from_iterator(
        [TEXT], trainers.BpeTrainer(vocab_size=380, special_tokens=specials, initial_alphabet=words.alphabet())
    )
    if splits_digits:
        learned.add_tokens([AddedToken(text, normalized=False) for text in ["<think>", "<thin", "ä ö"]])
    return learned


def randomized(model: transformers.PreTrainedModel) -> transformers.PreTrainedModel:
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.3)
    return model


def write_models() -> None:
    torch.manual_seed(0)
    plain = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer(False), eos_token=SPECIALS[0])
    chat = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer(True), eos_token=SPECIALS[2])
    chat.chat_template = TEMPLATE
    gpt2 = transformers.GPT2Config(
        vocab_size=380, n_positions=64, n_embd=12, n_layer=2, n_head=3, n_inner=70, bos_token_id=0, eos_token_id=0
    )
    shape: dict[str, Any] = dict(hidden_size=16, intermediate_size=20, num_hidden_layers=2, num_attention_heads=4)
    shape |= dict(num_key_value_heads=2, head_dim=4, max_position_embeddings=128, bos_token_id=1, eos_token_id=2)
    llama = transformers.LlamaConfig(vocab_size=400, tie_word_embeddings=True, rope_theta=500.0, **shape)
    qwen3 = transformers.Qwen3Config(vocab_size=383, attention_bias=True, **shape)

    randomized(transformers.GPT2LMHeadModel(gpt2)).save_pretrained(HERE / "gpt2")
    randomized(transformers.LlamaForCausalLM(llama)).bfloat16().save_pretrained(HERE / "llama", max_shard_size="15KB")
    randomized(transformers.Qwen3ForCausalLM(qwen3)).half().save_pretrained(HERE / "qwen3")
    for name, tokens in [("gpt2", plain), ("llama", chat), ("qwen3", chat)]:
        tokens.save_pretrained(HERE / name)

    # As the first GPT-2 was saved: no head, no prefix, mask buffers, and the tokenizer in two files.
    old = HERE / "gpt2-old"
    randomized(transformers.GPT2Model(gpt2)).save_pretrained(old)
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8).tril() for layer in range(2)}
    save_file(load_file(old / "model.safetensors") | masks, old / "model.safetensors", {"format": "pt"})
    plain.backend_tokenizer.model.save(str(old))


def expected(name: str) -> dict[str, Any]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens: Any = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokens(PROMPT, return_tensors="pt")
    logits = model(**ids).logits[0, -1]
    stride = len(logits) // LOGITS_KEPT
    greedy = model.generate(**ids, do_sample=False, max_new_tokens=24)[0, ids.input_ids.shape[1] :].tolist()
    record = {"prompt": PROMPT, "ids": ids.input_ids[0].tolist(), "greedy": greedy, "stride": stride}
    record["logits"] = [round(logit, 5) for logit in logits[::stride].tolist()]
    if tokens.chat_template:
        turn = [{"role": "user", "content": PROMPT}]
        record["chat_ids"] = tokens.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    return record


def main() -> None:
    tiny = ["gpt2", "gpt2-old", "llama", "qwen3"]
    for name in tiny:
        shutil.rmtree(HERE / name, ignore_errors=True)
    write_models()
    with torch.no_grad():
        records = {name: expected(str(HERE / name)) for name in tiny} | {f"hf:{name}": expected(name) for name in REAL}
    lines = [f"{json.dumps(name)}: {json.dumps(record, ensure_ascii=False)}" for name, record in records.items()]
    (HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
