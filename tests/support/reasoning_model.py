"""The small chat model, made into one that reasons.

Its token for "Sure" is renamed `<think>`, which its template puts before every reply, and " June" becomes `</think>`.
Asked for the months of the year, it therefore reasons up to May, closes the block, and answers from July on.
"""

import json
import shutil

from tests.support.installs import CHAT_MODEL, _cached, model_folder
from tests.support.real_engines import llama_server

QUESTION = "Write the twelve months in one sentence."
TEMPLATE = """\
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' }}
{%- if message.role == 'assistant' and loop.last %}
{{- '<think>' + (message.reasoning_content or '') + '</think>' }}
{%- endif %}
{{- (message.content or '') + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n<think>' }}{%- endif %}"""
_RENAMED = {"Sure": "<think>", "ĠJune": "</think>"}
_GGUF = "smol-q8_0.gguf"


def reasoning_folder():
    def install(folder):
        from tests.support.gguf_conversion import convert

        folder.mkdir()
        source = model_folder()
        for name in ("config.json", "generation_config.json", "special_tokens_map.json"):
            shutil.copy(source / name, folder)
        (folder / "model.safetensors").symlink_to(source / "model.safetensors")
        tokenizer = _with_tags(json.loads((source / "tokenizer.json").read_text()))
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        config = json.loads((source / "tokenizer_config.json").read_text()) | {"chat_template": TEMPLATE}
        del config["added_tokens_decoder"]
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        convert(folder, folder / _GGUF)

    return _cached("models/reasoning", (CHAT_MODEL, TEMPLATE, *_RENAMED), install)


def reasoning_gguf():
    return reasoning_folder() / _GGUF


def _with_tags(tokenizer):
    model = tokenizer["model"]
    added = tokenizer["added_tokens"]
    for old, new in _RENAMED.items():
        model["vocab"][new] = model["vocab"].pop(old)
        added.append(added[0] | {"id": model["vocab"][new], "content": new, "special": False})
    model["merges"] = [merge for merge in model["merges"] if _RENAMED.keys().isdisjoint(_tokens_of(merge))]
    return tokenizer | {"added_tokens": added}


def _tokens_of(merge):
    return *merge.split(" "), merge.replace(" ", "")


def reasoning_llama_server(slots=1):
    return llama_server(slots, context=2048 * slots, extra_args=("-m", reasoning_gguf(), "--jinja"))
