"""What becomes of each field of the APIs that are translated, and the reference page of all that is supported.

What is translated then meets its engine's column in protocol/support.py. To write the page:
python -m llm_server.api.support > docs/reference/fields.md
"""

from typing import NamedTuple

from llm_server.protocol import support
from llm_server.protocol.jsonio import Json


class Api(NamedTuple):
    """Each list has spaces between its names."""

    title: str
    passed: str  # as they are, like any field that the API does not define
    translated: str
    without_effect: str  # on the answer
    left_out: str  # and named in a header, since agents send them unasked
    refused: str
    roles: str
    tool_types: str  # those that the client runs. Any other is left out

    @property
    def own_fields(self) -> frozenset[str]:
        return frozenset(f"{self.translated} {self.without_effect} {self.left_out} {self.refused}".split())

    def left_out_of(self, body: Json) -> list[str]:
        return [name for name in self.left_out.split() if body.get(name)]


NO_EFFECT_IN_A_CHAT = (
    *("stream_options", "user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
RESPONSES = Api(
    "OpenAI Responses",
    passed="model stream temperature top_p presence_penalty frequency_penalty user",
    translated="input instructions max_output_tokens max_tokens tools tool_choice parallel_tool_calls text reasoning "
    "include top_logprobs truncation previous_response_id store background",
    without_effect="metadata client_metadata stream_options prompt_cache_key prompt_cache_retention "
    "prompt_cache_options safety_identifier service_tier max_tool_calls access_programs background_options "
    "storage_routing",
    left_out="context_management image moderation",
    refused="conversation prompt",
    roles="user assistant system developer",
    tool_types="function custom namespace apply_patch shell local_shell tool_search",
)
ANTHROPIC = Api(
    "Anthropic Messages",
    passed="model stream temperature top_p top_k",
    translated="messages system max_tokens stop_sequences tools tool_choice thinking metadata output_config "
    "output_format compaction",
    without_effect="cache_control service_tier inference_geo speed betas anthropic_version anthropic_beta diagnostics "
    "user_profile_id workspace_id billing_policy fallback_credit_token resumption server_timeout_minutes",
    left_out="context_management container mcp_servers fallbacks",
    refused="thread",
    roles="user assistant system",
    tool_types="custom bash text_editor memory",
)
OLLAMA = Api(
    "Ollama",
    passed="model stream",
    translated="messages prompt system context images raw suffix tools format options think logprobs top_logprobs "
    "truncate input dimensions",
    without_effect="keep_alive width height steps",
    left_out="",
    refused="template",
    roles="user assistant system developer tool",
    tool_types="function",
)

_INTRODUCTION = """# Fields, roles and tools

<!-- Made by `python -m llm_server.api.support`. Change the tables in the code, not this page. -->

Whatever changes an answer is honoured, translated or refused by name, in every API. The exceptions are things that
agents and front ends send unasked. Those are left out, and named in the header `X-Left-Out`, unless a stream's
headers went out while it waited.

## What each engine does

Each row names the engines that honour a field, as it is or in the proxy's translation. With any other, unless the row
says otherwise, the request goes to another backend of the model, or gets 400 `unsupported_parameter`. A value that
has no effect, such as `n: 1`, always passes. *Uncertain* means that the effect depends on the model, or on how the
engine was started.

`llm-server` is the bundled engine, and `tgi` stands for TEI too. Behind llama-swap, each model's own engine counts. A
hosted API or an unknown server gets every field. `tools` is named in the header if the engine says that the model
cannot use them.
"""


def _listed(names: str) -> str:
    return ", ".join(f"`{name}`" for name in names.split())


def _engines(row: support.Row, *treatments: str) -> str:
    cells = dict(zip(support.ENGINES, row.cells.split(), strict=True))
    those = [engine for engine, cell in cells.items() if cell in treatments]
    others = [engine for engine in cells if engine not in those]
    if len(others) > 3:
        return ", ".join(those)
    return f"all but {', '.join(others)}" if others else "all"


def _verdict(row: support.Row) -> str:
    parts = [_engines(row, support.HONOURED, support.TRANSLATED, support.SENT) or "none"]
    if sent := _engines(row, support.SENT):
        parts.append(f"uncertain on {sent}")
    if left_out := _engines(row, support.LEFT_OUT):
        parts.append(f"left out for {left_out}" if support.REFUSED in row.cells else "otherwise left out")
    return "; ".join(parts)


def _table(rows: tuple[support.Row, ...]) -> str:
    """Fields that fare alike share a line."""
    fields: dict[str, list[str]] = {}
    for row in rows:
        only = f" ({row.kinds[0]})" if len(row.kinds) == 1 else ""
        fields.setdefault(_verdict(row), []).extend(f"`{name}`{only}" for name in row.names.split())
    lines = (f"| {', '.join(names)} | {verdict} |\n" for verdict, names in fields.items())
    return f"| Fields | Honoured by |\n|---|---|\n{''.join(lines)}"


def _section(api: Api) -> str:
    rows = {
        "Passed on": api.passed,
        "Translated": api.translated,
        "No effect on the answer": api.without_effect,
        "Left out, and named": api.left_out,
        "Refused, if set": api.refused,
        "Roles": api.roles,
        "Tool types": api.tool_types,
    }
    lines = (f"- **{label}:** {_listed(names)}\n" for label, names in rows.items() if names)
    return f"### {api.title}\n\n{''.join(lines)}"


def page() -> str:
    synonyms = ", ".join(f"`{name}` as `{usual}`" for name, usual in support.SYNONYMS.items())
    return "\n".join(
        [
            _INTRODUCTION,
            _table(support.ROWS),
            f"- **Treated alike:** {synonyms}",
            f"- **Always left out, and named:** {_listed(' '.join(support.PAID_EXTRAS))}",
            f"- **No effect on the answer:** {_listed(' '.join(NO_EFFECT_IN_A_CHAT))}\n",
            "## Fields that only the admin may set\n",
            "These choose other weights, run code, or cost without bound. A client that sends one gets a 400. To offer "
            "one, put it in an\nalias: `aliases: {poet: {model: llama-3, defaults: {lora: [{id: 0, scale: 1}]}}}`.\n",
            _table(support.ADMINS_ROWS),
            "## The APIs that are translated\n",
            "In Responses and Messages, a tool of a type that is not listed, such as `web_search`, `file_search` or "
            "`mcp`, is left out and\nnamed in the header. A `tool_choice` that forces one gets a 400.\n",
            *map(_section, (RESPONSES, ANTHROPIC, OLLAMA)),
        ]
    )


if __name__ == "__main__":
    print(page(), end="")
