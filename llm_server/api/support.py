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

Whatever changes an answer is honoured, translated or refused by name. The exceptions are things that agents and front
ends send unasked. Those are left out, and named in the reply's `X-Left-Out` header.

## What each engine does

Every API's requests are put into OpenAI's form, so this table holds for all of them. The column `llm-server` is the
bundled engine, and `tgi` holds for TEI too.

- **yes**: the engine takes the field as it is.
- **ours**: the proxy translates it for the engine, or does the work itself.
- **400**: the request goes to another backend of the model, or else is refused with the code `unsupported_parameter`. A
  value that has no effect, such as `n: 1`, is always accepted.
- **header**: it is left out. A stream whose headers were sent while it waited cannot say so.
- **sent**: the engine gets it, and the effect depends on the model or on how the engine was started.

A hosted API or an unknown server gets every field, and decides for itself. Behind llama-swap, the column of
each model's own engine holds. `tools` is also named in the header where the engine says that the model cannot use them.
"""
_WORDS = {
    support.HONOURED: "yes",
    support.TRANSLATED: "ours",
    support.SENT: "sent",
    support.LEFT_OUT: "header",
    support.REFUSED: "400",
}


def _listed(names: str) -> str:
    return ", ".join(f"`{name}`" for name in names.split()) or "None"


def _table(rows: tuple[support.Row, ...]) -> str:
    lines = [["Field", *(f"`{engine}`" for engine in support.ENGINES)], ["---"] * (1 + len(support.ENGINES))]
    for row in rows:
        only = f" ({row.kinds[0]})" if len(row.kinds) == 1 else ""
        lines.append([_listed(row.names) + only, *(_WORDS[cell] for cell in row.cells.split())])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _section(api: Api) -> str:
    rows = {
        "Passed on": api.passed,
        "Translated": api.translated,
        "No effect on the answer": api.without_effect,
        "Left out, and named": api.left_out,
        "Refused where they name what is not here": api.refused,
        "Roles": api.roles,
        "Tool types": api.tool_types,
    }
    lines = (f"| {label} | {_listed(names)} |\n" for label, names in rows.items() if names)
    return f"### {api.title}\n\n| | |\n|---|---|\n{''.join(lines)}"


def page() -> str:
    synonyms = ", ".join(f"`{name}` for `{usual}`" for name, usual in support.SYNONYMS.items())
    return "\n".join(
        [
            _INTRODUCTION,
            _table(support.ROWS),
            f"These other names fare as the usual ones do: {synonyms}.\n",
            f"No backend is asked to run {_listed(' '.join(support.PAID_EXTRAS))}, which the header names.\n",
            f"These change no answer: {_listed(' '.join(NO_EFFECT_IN_A_CHAT))}.\n",
            "## Fields that only the admin may set\n",
            "These choose other weights, run code, or cost without bound. A client that sends one gets a 400. To offer "
            "one, put it in an\nalias: `aliases: {poet: {model: llama-3, defaults: {lora: [{id: 0, scale: 1}]}}}`.\n",
            _table(support.ADMINS_ROWS),
            "## The APIs that are translated\n",
            "In Responses and Messages, a tool of any other type, such as `web_search`, `file_search` or `mcp`, is "
            "left out and\nnamed in the header. A `tool_choice` that forces one gets a 400.\n",
            *map(_section, (RESPONSES, ANTHROPIC, OLLAMA)),
        ]
    )


if __name__ == "__main__":
    print(page(), end="")
