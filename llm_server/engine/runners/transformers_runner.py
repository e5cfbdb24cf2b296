"""Runs causal and embedding models through transformers, on a GPU where there is one."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from llm_server.engine.errors import EngineError
from llm_server.engine.model_files import read_json
from llm_server.engine.runners.interface import Floats, Piece, Runner, arriving_rows, leaving_rows, packed_rows, unpack
from llm_server.engine.runners.packed_attention import packed_attention
from llm_server.engine.runners.stages import WHOLE, Stage
from llm_server.engine.runners.transformers_stage import StageEnds, stage_class

log = logging.getLogger(__name__)

# Families whose layers mix tokens by plain attention alone, and which the tests compare with transformers' own result.
PACKED_FAMILIES = frozenset(
    {"gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2", "phi"}
    | {"phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "starcoder2"}
)
UNSTATED_CONTEXT_LENGTH = 2048


def load_transformers_runner(folder: Path, stage: Stage) -> Runner:
    try:
        model, generates = _load_model(folder, stage)
        return _choose_runner(model, generates, folder) if stage == WHOLE else PackedRunner(model, folder, stage)
    except EngineError:
        raise
    except Exception as error:
        raise EngineError(f"transformers could not load {folder}: {error}") from error


def _choose_runner(model: Any, generates: bool, folder: Path) -> Runner:
    if not generates:
        return EncoderRunner(model, folder)
    if _can_pack(model.config):
        return PackedRunner(model, folder)
    log.info("Requests to this %s model take turns within a step, without batching", model.config.model_type)
    return TurnTakingRunner(model, folder)


def _load_model(folder: Path, stage: Stage) -> tuple[Any, bool]:
    library: Any = transformers
    config = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise EngineError(f"{config.model_type} is an encoder-decoder model. Pick a causal or an embedding model.")
    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    headless = (folder / "modules.json").exists()
    generates = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder and not headless
    device = torch.accelerator.current_accelerator(check_available=True)
    loader = library.AutoModelForCausalLM if generates else library.AutoModel
    if stage != WHOLE:
        if not generates or not _can_pack(config):
            raise EngineError(f"This {config.model_type} model cannot be split. Run it without --ray-workers.")
        whole = getattr(library, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type])
        loader = stage_class(whole, stage, _own_layers(config, stage))
    model = loader.from_pretrained(
        folder, dtype="auto" if device else torch.float32, use_safetensors=True, trust_remote_code=False
    )
    return model.to(device or "cpu").eval(), generates


def _own_layers(config: Any, stage: Stage) -> range:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
    return stage.layers({name: getattr(config, name, None) for name in names})


def _can_pack(config: Any) -> bool:
    # These scalings follow the longest position in a pass, so one request would change another's result.
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return config.model_type in PACKED_FAMILIES and rope_type not in ("dynamic", "longrope")


class _TransformersRunner:
    generates = True

    def __init__(self, model: Any, folder: Path) -> None:
        self._model = model
        config = model.config.get_text_config()
        self.name = f"transformers on {model.device.type}"
        self.vocabulary_size: int = config.vocab_size
        self.context_length: int = getattr(config, "max_position_embeddings", None) or UNSTATED_CONTEXT_LENGTH
        self.prefill_tokens: int | None = 128 if model.device.type == "cpu" else 2048

    def _tensor(self, values: Sequence[Any]) -> Any:
        return torch.tensor(values, dtype=torch.long, device=self._model.device)


class PackedRunner(_TransformersRunner):
    """One forward pass for all requests, laid end to end."""

    def __init__(self, model: Any, folder: Path, stage: Stage = WHOLE) -> None:
        super().__init__(model, folder)
        self._stage = stage
        self._ends = StageEnds(model, _own_layers(model.config, stage))
        transformers.AttentionInterface.register("llm_server_packed", packed_attention)
        model.set_attn_implementation("llm_server_packed")

    def forward(self, pieces: Sequence[Piece]) -> list[Floats | None]:
        wants_hidden = any(piece.wanted == "hidden" for piece in pieces)
        last_rows = [rows.stop - 1 for piece, rows in packed_rows(pieces) if piece.wanted == "logits"]
        if self._stage.is_first:
            given = {"input_ids": self._tensor([[token for piece in pieces for token in piece.tokens]])}
        else:
            arriving = torch.from_numpy(arriving_rows(pieces))[None]
            self._ends.arriving = arriving.to(self._model.device, self._model.dtype)
            given = {"inputs_embeds": self._ends.arriving}
        with torch.inference_mode():
            result = self._model(
                **given,
                position_ids=self._tensor([[at for piece in pieces for at in range(piece.start, piece.end)]]),
                logits_to_keep=self._tensor(last_rows),
                output_hidden_states=wants_hidden,
                use_cache=False,
                pieces=pieces,
            )
        if not self._stage.is_last:
            return leaving_rows(pieces, _floats(self._ends.leaving[0]))
        return unpack(pieces, _floats(result.logits[0]), _floats(result.hidden_states[-1][0]) if wants_hidden else None)


class TurnTakingRunner(_TransformersRunner):
    """A forward pass for each request, with the model's own attention and cache."""

    def __init__(self, model: Any, folder: Path) -> None:
        super().__init__(model, folder)
        probe = Piece([0], 0, [], "nothing")
        self.forward([probe])
        # A recurrent layer that is given the second piece of a prompt may silently forget the first.
        if not all(_holds_only_keys_and_values(cache) for _, cache in probe.cache):
            self.prefill_tokens = None

    def forward(self, pieces: Sequence[Piece]) -> list[Floats | None]:
        with torch.inference_mode():
            return [self._forward_one(piece) for piece in pieces]

    def _forward_one(self, piece: Piece) -> Floats | None:
        result = self._model(
            input_ids=self._tensor([piece.tokens]),
            output_hidden_states=piece.wanted == "hidden",
            use_cache=True,
            **dict(piece.cache),
        )
        piece.cache[:] = [(name, result[name]) for name in ("past_key_values", "cache_params") if name in result]
        if not piece.cache:
            raise EngineError("This model returns no cache, which the engine needs. Pick another model.")
        if piece.wanted == "hidden":
            return _floats(result.hidden_states[-1][0])
        return _floats(result.logits[0, -1]) if piece.wanted == "logits" else None


class EncoderRunner(_TransformersRunner):
    """Embedding models, which read each text whole."""

    generates = False

    def __init__(self, model: Any, folder: Path) -> None:
        super().__init__(model, folder)
        self.prefill_tokens = None
        # RoBERTa and its kin have more positions than they can use.
        stated = read_json(folder / "tokenizer_config.json").get("model_max_length") or self.context_length
        self.context_length = int(min(self.context_length, stated))

    def forward(self, pieces: Sequence[Piece]) -> list[Floats | None]:
        longest = max(piece.end for piece in pieces)
        filler = getattr(self._model.config, "pad_token_id", None) or 0
        tokens = [[*piece.tokens, *[filler] * (longest - piece.end)] for piece in pieces]
        real = [[1] * piece.end + [0] * (longest - piece.end) for piece in pieces]
        with torch.inference_mode():
            result = self._model(input_ids=self._tensor(tokens), attention_mask=self._tensor(real))
        return [rows[: piece.end] for piece, rows in zip(pieces, _floats(result.last_hidden_state), strict=True)]


def _holds_only_keys_and_values(cache: Any) -> bool:
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(type(layer) in plain for layer in cache.layers)


def _floats(tensor: Any) -> Floats:
    array: Floats = tensor.float().cpu().numpy()
    return array
