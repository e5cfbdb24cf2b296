"""Reads a Llama-family model's shape and weights into float32 arrays."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from llm_server.engine.errors import EngineError
from llm_server.engine.model_files import weight_files
from llm_server.engine.runners.interface import Floats
from llm_server.engine.runners.stages import Stage

Config = dict[str, Any]


def unsupported_feature(config: Config) -> str | None:
    """What keeps the numpy runner from this model, if anything does."""
    if config.get("model_type") not in ("llama", "mistral", "qwen2", "qwen3"):
        return f"the {config.get('model_type')} architecture"
    if config.get("quantization_config"):
        return "quantized weights"
    if config.get("hidden_act", "silu") != "silu":
        return f"the {config['hidden_act']} activation"
    if config.get("sliding_window") and config.get("use_sliding_window", config["model_type"] == "mistral"):
        return "sliding-window attention"
    if (kind := _rope(config)["rope_type"]) not in ("default", "linear", "llama3"):
        return f"{kind} position scaling"
    return None


def _rope(config: Config) -> Config:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10000), "rope_type": given.get("type", "default"), **given}


def rotary_frequencies(config: Config, head_size: int) -> Floats:
    rope = _rope(config)
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Slow rotations are stretched, fast ones are kept, and those between are blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
        frequencies *= kept + (1 - kept) / rope["factor"]
    return np.asarray(frequencies, np.float32)


@dataclass(frozen=True)
class Linear:
    weight: Floats
    """Inputs by outputs: BLAS multiplies a few rows faster by this layout than by the stored one."""
    bias: Floats | None = None

    def __call__(self, rows: Floats) -> Floats:
        result = rows @ self.weight
        return result if self.bias is None else result + self.bias


@dataclass(frozen=True)
class Layer:
    attention_norm: Floats
    query_key_value: Linear
    query_norm: Floats | None
    key_norm: Floats | None
    attention_output: Linear
    mlp_norm: Floats
    gate_and_up: Linear
    down: Linear


class LlamaWeights:
    """Those of one stage. Only the first has `embeddings`, and only the last has `final_norm` and `head`."""

    def __init__(self, folder: Path, config: Config, stage: Stage) -> None:
        tensors = _Tensors(folder)
        self.layers = [_layer(tensors, f"layers.{index}.") for index in stage.layers(config)]
        self.vocabulary_size: int = tensors.describe("embed_tokens.weight")["shape"][0]
        # An embedding model may come without a head.
        has_own_head = "lm_head.weight" in tensors and not config.get("tie_word_embeddings")
        self.has_head = has_own_head or bool(config.get("tie_word_embeddings"))
        if stage.is_first or (stage.is_last and not has_own_head):
            self.embeddings = tensors.linear("embed_tokens")
        if stage.is_last:
            self.final_norm = tensors.take("norm.weight")
            self.head = tensors.linear("lm_head") if has_own_head else self.embeddings


class _Tensors:
    """The stored tensors, each read when it is asked for. The safetensors package gives numpy no bfloat16."""

    def __init__(self, folder: Path) -> None:
        self._stored: dict[str, dict[str, Any]] = {}
        safe_open: Any = safetensors.safe_open  # typed in some releases only
        for path in weight_files(folder):
            try:
                with safe_open(path, "numpy") as checked, path.open("rb") as file:
                    index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                    for name in checked.keys():  # noqa: SIM118
                        place = {"path": path, "offset": file.tell() + index[name]["data_offsets"][0]}
                        self._stored[name.removeprefix("model.")] = index[name] | place
            except safetensors.SafetensorError as error:
                raise EngineError(f"{path} is damaged ({error}). Download it again.") from error

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def describe(self, name: str) -> dict[str, Any]:
        if name not in self:
            raise EngineError(f"The weights lack {name}, which config.json calls for.")
        return self._stored[name]

    def take(self, name: str) -> Floats:
        tensor = self.describe(name)
        if (stored_as := {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}.get(tensor["dtype"])) is None:
            raise EngineError(f"The numpy runner lacks {tensor['dtype']} weights. Use the transformers runner.")
        values: Any = np.memmap(tensor["path"], stored_as, "r", tensor["offset"], tuple(tensor["shape"]))
        if tensor["dtype"] == "BF16":  # the upper half of a float32
            return np.asarray(np.left_shift(values, 16, dtype=np.uint32)).view(np.float32)
        return np.array(values, np.float32)

    def take_if_present(self, name: str) -> Floats | None:
        return self.take(name) if name in self else None

    def linear(self, *names: str) -> Linear:
        """Several projections of one input, joined into one."""
        weight = np.ascontiguousarray(np.concatenate([self.take(f"{name}.weight") for name in names]).T)
        if f"{names[0]}.bias" not in self:
            return Linear(weight)
        return Linear(weight, np.concatenate([self.take(f"{name}.bias") for name in names]))


def _layer(tensors: _Tensors, prefix: str) -> Layer:
    return Layer(
        attention_norm=tensors.take(f"{prefix}input_layernorm.weight"),
        query_key_value=tensors.linear(*(f"{prefix}self_attn.{part}_proj" for part in "qkv")),
        query_norm=tensors.take_if_present(f"{prefix}self_attn.q_norm.weight"),
        key_norm=tensors.take_if_present(f"{prefix}self_attn.k_norm.weight"),
        attention_output=tensors.linear(f"{prefix}self_attn.o_proj"),
        mlp_norm=tensors.take(f"{prefix}post_attention_layernorm.weight"),
        gate_and_up=tensors.linear(f"{prefix}mlp.gate_proj", f"{prefix}mlp.up_proj"),
        down=tensors.linear(f"{prefix}mlp.down_proj"),
    )
