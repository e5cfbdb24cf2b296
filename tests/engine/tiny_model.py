"""A two-layer Llama whose tokens are single bytes. It needs no download, and a step takes under a millisecond."""

import json

import numpy as np
from safetensors.numpy import save_file

START, END = 256, 257
VOCABULARY_SIZE = 258
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.content == 'refuse me' %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "<s>{{ message.role }}: {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<s>{{ speaker | default('assistant') }}: {% endif %}"
)


def write_tokenizer(folder, **changes):
    """Token n is byte n, written as SentencePiece writes the bytes that it falls back on."""
    special = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<s>": START, "</s>": END}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": START, "content": "<s>", **special}, {"id": END, "content": "</s>", **special}],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | changes))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "</s>"}))


def write_tiny_model(folder, says=None, **config_changes):
    """With `says`, a sequence of distinct tokens, the model follows each of them with the next."""
    width = 320 if says else 32
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "head_dim": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "max_position_embeddings": 1_000_000,
        "eos_token_id": END,
    }
    shapes = {
        "model.embed_tokens": (VOCABULARY_SIZE, width),
        "lm_head": (VOCABULARY_SIZE, width),
        "model.norm": (width,),
    }
    for layer in range(config_changes.get("num_hidden_layers", 2)):
        for name, shape in {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (32, width),
            "self_attn.k_proj": (16, width),
            "self_attn.v_proj": (16, width),
            "self_attn.o_proj": (width, 32),
            "mlp.gate_proj": (48, width),
            "mlp.up_proj": (48, width),
            "mlp.down_proj": (width, 48),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    random = np.random.default_rng(0)
    weights = {
        name: np.ones(shape) if len(shape) == 1 else random.normal(0, 0 if says else 0.3, shape)
        for name, shape in shapes.items()
    }
    if says:
        weights["model.embed_tokens"] = np.eye(VOCABULARY_SIZE, width)
        weights["lm_head"][list(says[1:]), list(says[:-1])] = 10
    else:
        weights["lm_head"][128:] = 0  # greedy replies are then ASCII, and never end by themselves
    folder.mkdir(parents=True, exist_ok=True)
    save_file({f"{name}.weight": w.astype(np.float32) for name, w in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    write_tokenizer(folder)
    return str(folder)
