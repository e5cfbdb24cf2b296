"""Small models that are not for chat, converted for llama.cpp and whisper.cpp."""

import json
import struct

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from tests.support.installs import _cached, _run, model_folder, python_env

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"


def bert_model(name):
    """The embedder or the reranker as a GGUF file."""
    return _converted(name, "model.gguf", _write_bert)


def whisper_model():
    return _converted(WHISPER, "model.bin", _write_whisper)


def _converted(name, file_name, write):
    def install(folder):
        folder.mkdir()
        write(model_folder(name), folder / file_name)

    return _cached(f"models/converted-{name.rpartition('/')[2]}", (name, file_name), install) / file_name


def _vocabulary(source):
    numbers = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    return sorted(numbers, key=numbers.get)


def _write_bert(source, target):
    config, weights = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    is_reranker = "classifier.weight" in weights
    writer = gguf.GGUFWriter(target, "bert")
    for add, key in (
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_layer_norm_eps, "layer_norm_eps"),
        (writer.add_token_type_count, "type_vocab_size"),
    ):
        add(config[key])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.RANK if is_reranker else gguf.PoolingType.MEAN)
    _add_word_pieces(writer, _vocabulary(source))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    head = {"pooler.dense": "cls", "classifier": "cls.output"} if is_reranker else {}
    for name, values in weights.items():
        layer, _, role = name.removeprefix("bert.").rpartition(".")
        if layer in head or (role != "position_ids" and layer != "pooler.dense"):
            writer.add_tensor(f"{head.get(layer) or names.get_name(layer)}.{role}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_word_pieces(writer, pieces):
    """WordPiece marks what continues a word; llama.cpp marks what begins one."""
    controls = {piece for piece in pieces if len(piece) > 2 and piece[0] + piece[-1] == "[]"}
    writer.add_tokenizer_model("bert")
    writer.add_token_list([piece if piece in controls else ("▁" + piece).removeprefix("▁##") for piece in pieces])
    writer.add_token_types([gguf.TokenType.CONTROL if piece in controls else gguf.TokenType.NORMAL for piece in pieces])
    for add, piece in (
        (writer.add_bos_token_id, "[CLS]"),
        (writer.add_eos_token_id, "[SEP]"),
        (writer.add_sep_token_id, "[SEP]"),
        (writer.add_unk_token_id, "[UNK]"),
        (writer.add_pad_token_id, "[PAD]"),
        (writer.add_mask_token_id, "[MASK]"),
    ):
        add(pieces.index(piece))


# Hugging Face's names for Whisper's weights, and OpenAI's, which whisper.cpp reads. Replaced in this order.
_WHISPER_NAMES = (
    *(("model.", ""), ("layers.", "blocks."), ("fc1", "mlp.0"), ("fc2", "mlp.2"), ("final_layer_norm", "mlp_ln")),
    *(("self_attn", "attn"), ("encoder_attn", "cross_attn"), ("attn_layer_norm", "attn_ln")),
    *(("q_proj", "query"), ("k_proj", "key"), ("v_proj", "value"), ("out_proj", "out")),
    *(("encoder.layer_norm", "encoder.ln_post"), ("decoder.layer_norm", "decoder.ln")),
    *(("embed_positions.weight", "positional_embedding"), ("embed_tokens", "token_embedding")),
)
_WHISPER_SHAPE = (
    *("vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    *("max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers", "num_mel_bins"),
)


def _write_whisper(source, target):
    """ggml's old format: the shape, the mel filters, the tokens' bytes, then each tensor."""

    def integers(*values):
        return struct.pack(f"<{len(values)}i", *values)

    config = json.loads((source / "config.json").read_text())
    filters = np.array(json.loads((source / "preprocessor_config.json").read_text())["mel_filters"], np.float32)
    byte_of = {character: byte for byte, character in gguf.vocab.bytes_to_unicode().items()}
    tokens = [bytes(map(byte_of.get, token)) for token in _vocabulary(source)]
    with target.open("wb") as file:
        file.write(b"lmgg" + integers(*(config[key] for key in _WHISPER_SHAPE), 1))
        file.write(integers(*filters.shape) + filters.tobytes())
        file.write(integers(len(tokens)) + b"".join(integers(len(token)) + token for token in tokens))
        for name, values in load_file(source / "model.safetensors").items():
            for old, new in _WHISPER_NAMES:
                name = name.replace(old, new)
            is_half = values.ndim > 1 and "positional" not in name
            shape = (*values.shape, 1) if "conv" in name and values.ndim == 1 else values.shape
            file.write(integers(len(shape), len(name), is_half, *reversed(shape)) + name.encode())
            file.write(values.astype(np.float16 if is_half else np.float32).tobytes())


def spoken(text):
    """A WAV file in which Piper's LJSpeech voice, which is in the public domain, reads `text`."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

    def install(folder):
        for file_name in (voice, f"{voice}.json"):
            hf_hub_download("rhasspy/piper-voices", file_name, local_dir=folder)
        python = python_env("piper", "piper-tts") / "bin/python"
        steady = ("--noise-scale=0", "--noise-w-scale=0")  # or each machine would get another recording
        _run(python, "-m", "piper", "-m", folder / voice, "-f", folder / "speech.wav", *steady, "--", text)

    return _cached("models/piper", (voice, text), install) / "speech.wav"
