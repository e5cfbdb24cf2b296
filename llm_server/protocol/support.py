"""The table of what each engine does with each field, role and tool type that changes an answer.

Requests of every API have OpenAI's form by the time they meet it. A server that has no column gets every field, and
decides for itself. `python -m llm_server.api.support` prints the reference page.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from llm_server.protocol.endpoints import Kind
from llm_server.protocol.errors import UNSUPPORTED, ApiError
from llm_server.protocol.jsonio import Json

ENGINES = MappingProxyType(
    {
        "vllm": "vLLM",
        "sglang": "SGLang",
        "llama.cpp": "llama.cpp",
        "llama-cpp-python": "llama-cpp-python",
        "tgi": "TGI or TEI",
        "llm-server": "the bundled engine",
        "ollama": "Ollama",
        "fastchat": "a FastChat worker",
        "vllm-demo": "vLLM's demo server",
    }
)
HONOURED, TRANSLATED, SENT, LEFT_OUT, REFUSED = "yt?o-"  # what is sent is up to the model, or to the kind of worker
LEFT_OUT_HEADER = "X-Left-Out"


class Row(NamedTuple):
    names: str  # with spaces between them
    kinds: tuple[Kind, ...]
    off: tuple[Any, ...]  # the values that have no effect. Front ends send dozens of fields at those
    cells: str  # one for each engine


_TEXT: tuple[Kind, ...] = ("chat", "completion")
_CHAT: tuple[Kind, ...] = ("chat",)
_COMPLETION: tuple[Kind, ...] = ("completion",)
_ANY: tuple[Kind, ...] = (*_TEXT, "embedding", "rerank")
_EMPTY: tuple[Any, ...] = (False, "", [], {})
_PLAIN: tuple[Any, ...] = ({"type": "text"}, {})

# fmt: off
ROWS = (
    Row("temperature top_p stop",                     _TEXT,       (),               "y y y y y y y y y"),
    Row("max_tokens max_completion_tokens",           _TEXT,       (),               "y y t t t t t t t"),
    Row("n",                                          _TEXT,       (1,),             "y y y - - - - - -"),
    Row("n_cmpl",                                     _TEXT,       (1,),             "- - y - - - - - -"),
    Row("seed",                                       _TEXT,       (-1,),            "y ? y y y y y ? y"),
    Row("top_k",                                      _TEXT,       (0, -1),          "y y y y o y y y y"),
    Row("min_p",                                      _TEXT,       (0,),             "y y y y o y y ? y"),
    Row("presence_penalty frequency_penalty",         _TEXT,       (0,),             "y y y y y y y ? y"),
    Row("repetition_penalty",                         _CHAT,       (1,),             "y y t t o y t ? y"),
    Row("repetition_penalty",                         _COMPLETION, (1,),             "y y t t y y t ? y"),
    Row("typical_p",                                  _TEXT,       (1,),             "- - y - - - y - -"),
    Row("top_n_sigma",                                _TEXT,       (0, -1),          "- - y - - - - - -"),
    Row("mirostat",                                   _TEXT,       _EMPTY,           "- - y t - - - - -"),
    Row("dry_multiplier xtc_probability",             _TEXT,       _EMPTY,           "- - y - - - - - -"),
    Row("dynatemp_range dynamic_temperature",         _TEXT,       _EMPTY,           "- - y - - - - - -"),
    Row("logit_bias custom_token_bans",               _TEXT,       _EMPTY,           "y y y y - y - - -"),
    Row("stop_token_ids",                             _TEXT,       _EMPTY,           "y y - - - y - y y"),
    Row("ignore_eos",                                 _TEXT,       _EMPTY,           "y y y - - y - - y"),
    Row("min_tokens",                                 _TEXT,       _EMPTY,           "y y - y - y - - y"),
    Row("bad_words allowed_token_ids use_beam_search", _TEXT,      _EMPTY,           "y - - - - - - - -"),
    Row("include_stop_str_in_output prompt_logprobs", _TEXT,       _EMPTY,           "y - - - - - - - -"),
    Row("truncate_prompt_tokens",                     _ANY,        _EMPTY,           "y - - - - - - - -"),
    Row("best_of num_beams guidance_scale tfs tfs_z", _TEXT,       (1,),             "- - - - - - - - -"),
    Row("encoder_repetition_penalty",                 _TEXT,       (1,),             "- - - - - - - - -"),
    Row("top_a smoothing_factor penalty_alpha",       _TEXT,       _EMPTY,           "- - - - - - - - -"),
    Row("epsilon_cutoff eta_cutoff",                  _TEXT,       _EMPTY,           "- - - - - - - - -"),
    Row("no_repeat_ngram_size banned_strings",        _TEXT,       _EMPTY,           "- - - - - - - - -"),
    Row("images image_data audio",                    _TEXT,       _EMPTY,           "- - - - - - - - -"),
    Row("modalities",                                 _TEXT,       (["text"], []),   "- - - - - - - - -"),
    Row("response_format",                            _CHAT,       _PLAIN,           "y y y t t - t - -"),
    Row("response_format",                            _COMPLETION, _PLAIN,           "y y t - - - t - -"),
    Row("json_schema",                                _TEXT,       _EMPTY,           "t t y - - - - - -"),
    Row("grammar",                                    _TEXT,       _EMPTY,           "t t y y - - - - -"),
    Row("regex",                                      _TEXT,       _EMPTY,           "t y - - - - - - -"),
    Row("structured_outputs",                         _TEXT,       _EMPTY,           "y - - - - - - - -"),
    Row("guided_choice",                              _TEXT,       _EMPTY,           "t - - - - - - - -"),
    Row("logprobs top_logprobs",                      _CHAT,       _EMPTY,           "y y y y y - t - -"),
    Row("logprobs top_logprobs",                      _COMPLETION, _EMPTY,           "y y t y - - t - -"),
    Row("n_probs",                                    _CHAT,       _EMPTY,           "- - y - - - - - -"),
    Row("echo",                                       _COMPLETION, _EMPTY,           "y y - y - y t t t"),
    Row("suffix",                                     _COMPLETION, _EMPTY,           "t t t y t t y - -"),
    Row("suffix",                                     _CHAT,       _EMPTY,           "- - - - - - - - -"),
    Row("tools",                                      _CHAT,       _EMPTY,           "y y y y y - y - -"),
    Row("tool_choice",                                _CHAT,       ("none", "auto"), "y y t y y - t - -"),
    Row("tools",                                      _COMPLETION, _EMPTY,           "- - - - - - - - -"),
    Row("parallel_tool_calls",                        _CHAT,       (True,),          "y y y o o o o o o"),
    Row("functions",                                  _TEXT,       _EMPTY,           "- - - y - - - - -"),
    Row("function_call",                              _TEXT,       ("none", "auto"), "- - - y - - - - -"),
    Row("documents",                                  _TEXT,       _EMPTY,           "y - - - - - - - -"),
    Row("reasoning_effort",                           _CHAT,       _EMPTY,           "y y t o o o t o o"),
    Row("chat_template_kwargs",                       _CHAT,       _EMPTY,           "y y y o o o t o o"),
    Row("thinking_budget_tokens",                     _CHAT,       (),               "t o y o o o o o o"),
    Row("thinking_token_budget",                      _CHAT,       (),               "y o t o o o o o o"),
    Row("continue_final_message",                     _CHAT,       _EMPTY,           "y y y o ? y ? t t"),
    Row("verbosity",                                  _CHAT,       ("medium",),      "o o o o o o o o o"),
    Row("moderation",                                 _CHAT,       _EMPTY,           "o o o o o o o o o"),
    Row("role:system role:user role:assistant",       _CHAT,       (),               "y y y y y y y y y"),
    Row("role:developer",                             _CHAT,       (),               "y t y t t y t t t"),
    Row("role:tool",                                  _CHAT,       (),               "y y y y y - y - -"),
    Row("role:function",                              _CHAT,       (),               "- - - y - - - - -"),
    Row("tool:custom",                                _CHAT,       (),               "- - - - - - - - -"),
    Row("dimensions",                                 ("embedding",), _EMPTY,        "y y t t y ? y - -"),
    Row("instruction",                                ("rerank",), _EMPTY,           "y t - - - - - - -"),
    Row("max_tokens_per_doc",                         ("rerank",), _EMPTY,           "y - - - - - - - -"),
)
# These choose weights, run code or cost without bound, so only an alias's `defaults` may set them.
ADMINS_ROWS = (
    Row("lora",                                       _ANY,        _EMPTY,           "- - y - - - - - -"),
    Row("lora_path",                                  _ANY,        _EMPTY,           "- y - - - - - - -"),
    Row("mm_processor_kwargs",                        _ANY,        _EMPTY,           "y y - - - - - - -"),
    Row("chat_template media_io_kwargs vllm_xargs",   _ANY,        _EMPTY,           "y - - - - - - - -"),
    Row("prompt_embeds",                              _ANY,        _EMPTY,           "y - - - - - - - -"),
    Row("custom_logit_processor custom_params",       _ANY,        _EMPTY,           "- y - - - - - - -"),
    Row("images_config video_config",                 _ANY,        _EMPTY,           "- y - - - - - - -"),
    Row("max_dynamic_patch min_dynamic_patch",        _ANY,        _EMPTY,           "- y - - - - - - -"),
    Row("input_ids embed_overrides",                  _ANY,        _EMPTY,           "- y - - - - - - -"),
    Row("adapters input_embeds logits_processors",    _ANY,        _EMPTY,           "- - - - - - - - -"),
)
# fmt: on
# Other names for a field, which fare as it does.
SYNONYMS = MappingProxyType(
    {
        **dict.fromkeys(("grammar_string", "guided_grammar", "ebnf"), "grammar"),
        "guided_json": "json_schema",
        "guided_regex": "regex",
        "typical": "typical_p",
        "nsigma": "top_n_sigma",
        "mirostat_mode": "mirostat",
        "repeat_penalty": "repetition_penalty",
        "n_probs": "logprobs",
    }
)
PAID_EXTRAS = ("web_search_options", "plugins", "models", "route")  # of hosted APIs. No backend gets them


def _rows_for(kind: Kind) -> dict[str, Row]:
    rows = {name: row for row in (*ROWS, *ADMINS_ROWS) if kind in row.kinds for name in row.names.split()}
    return {name: rows[same] for name, same in SYNONYMS.items() if same in rows} | rows


_BY_KIND = MappingProxyType({kind: _rows_for(kind) for kind in _ANY})
_OFF: Mapping[str, tuple[Any, ...]] = {name: row.off for rows in _BY_KIND.values() for name, row in rows.items()}
_COLUMNS = {engine: 2 * index for index, engine in enumerate(ENGINES)} | {"tei": 2 * list(ENGINES).index("tgi")}
_MAY_BE_LEFT_OUT = frozenset(
    {"tools", *PAID_EXTRAS, *(n for r in ROWS if LEFT_OUT in r.cells for n in r.names.split())}
)
ADMINS_FIELDS = frozenset(name for row in ADMINS_ROWS for name in row.names.split())


def fate(engine: str, kind: Kind, name: str) -> str:
    row = _BY_KIND.get(kind, {}).get(name)
    return row.cells[_COLUMNS[engine]] if row and engine in _COLUMNS else SENT


def is_switched_off(name: str, value: Any) -> bool:
    """Whether the table has this field, and the value has no effect."""
    return value in _OFF.get(name, ())


def is_in_use(name: str, value: Any) -> bool:
    return value is not None and not is_switched_off(name, value)


def first_refused(engine: str, kind: Kind, body: Json) -> str | None:
    names = [name for name, value in body.items() if name in _OFF and is_in_use(name, value)]
    if body.get("tool_choice") == "none" and "tools" in names:
        names.remove("tools")
    if kind == "chat":
        names += [f"role:{role}" for role in {message["role"] for message in body.get("messages", ())}]
        tools = body["tools"] if isinstance(body.get("tools"), list) else ()
        names += ["tool:custom" for tool in tools if isinstance(tool, dict) and tool.get("type") == "custom"]
    return next((name for name in names if fate(engine, kind, name) == REFUSED), None)


def unsupported(engine: str, what: str, field: str) -> ApiError:
    title = ENGINES.get(engine, engine)
    message = f"This model runs on {title}, which does not support {what}. Leave it out, or use another model."
    return ApiError(400, message, UNSUPPORTED, param=field)


def fit(engine: str, kind: Kind, body: Json) -> None:
    """Refuses what the engine would ignore, and gives each synonym's value its usual name, in place."""
    if engine not in _COLUMNS:
        return
    if name := first_refused(engine, kind, body):
        group, _, member = name.partition(":")
        if member:
            raise unsupported(engine, f"the {group} type '{member}'", "messages" if group == "role" else "tools")
        raise unsupported(engine, f"'{name}'" + (" above 1" if name in ("n", "best_of") else ""), name)
    for name in body.keys() & SYNONYMS.keys():
        usual, rows = SYNONYMS[name], _BY_KIND.get(kind, {})
        if rows.get(name) is rows.get(usual) and is_in_use(name, body[name]) and not is_in_use(usual, body.get(usual)):
            body[usual] = body[name]


def may_be_left_out(body: Json) -> tuple[str, ...]:
    """The fields in use that clients send unasked, and that are therefore not refused where they have no effect."""
    return tuple(sorted(name for name in body.keys() & _MAY_BE_LEFT_OUT if is_in_use(name, body[name])))


def is_left_out(engine: str, kind: Kind, name: str) -> bool:
    return name in PAID_EXTRAS or fate(engine, kind, name) == LEFT_OUT
