"""Puts a request into each engine's words. Inside the proxy a field has OpenAI's name, else vLLM's, else llama.cpp's.

Each function changes the top level of `body` in place. protocol/support.py has refused what the engine lacks.
"""

from llm_server.backends.openai import providers
from llm_server.backends.reading import dig, without
from llm_server.protocol import jsonio
from llm_server.protocol.errors import bad_field
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind

_NEUTRAL_VALUES: tuple[tuple[str, object], ...] = ("presence_penalty", 0), ("top_p", 1), ("logit_bias", {})
_VLLM_CONSTRAINTS = {"json_schema": "json", "grammar": "grammar", "regex": "regex", "guided_choice": "choice"}


def unchanged(kind: Kind, body: Json) -> None:
    pass


def for_vllm(kind: Kind, body: Json) -> None:
    _as_vllm_samplers(body)
    _rename(body, "thinking_budget_tokens", "thinking_token_budget")
    if given := next(filter(body.get, _VLLM_CONSTRAINTS), None):
        body["structured_outputs"] = body.get("structured_outputs") or {_VLLM_CONSTRAINTS[given]: body[given]}


def for_sglang(kind: Kind, body: Json) -> None:
    _as_vllm_samplers(body)
    _developer_as_system(body)
    _copy(body, "instruction", "instruct")
    schema = body.get("json_schema")
    if isinstance(schema, dict) and schema:
        if kind == "chat":  # it reads `json_schema` in completions only
            wrapped = {"type": "json_schema", "json_schema": {"name": "reply", "schema": body.pop("json_schema")}}
            body.setdefault("response_format", wrapped)
        else:
            body["json_schema"] = jsonio.dumps(schema).decode()
    elif body.get("grammar") and not schema:
        body.setdefault("ebnf", body["grammar"])


def for_llama_cpp(kind: Kind, body: Json) -> None:
    _as_llama_cpp_samplers(body)
    if kind == "completion" and (schema := _wanted_schema(body)):  # it reads `response_format` in chats only
        body["json_schema"] = schema
    if kind == "completion" and type(body.get("logprobs")) is int:  # at 0 it would leave out the chosen token's too
        body["logprobs"] = max(1, body["logprobs"])
    _copy(body, "thinking_token_budget", "thinking_budget_tokens")
    if isinstance(effort := body.get("reasoning_effort"), str):  # only the template can act on it
        arguments = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": low_to_high(effort)}
        body["chat_template_kwargs"] = arguments | (body.get("chat_template_kwargs") or {})
    for_any_engine(kind, body)


def for_any_engine(kind: Kind, body: Json) -> None:
    """Says a named `tool_choice` in the way that all engines obey. llama.cpp would read it as "auto"."""
    if (name := dig(body, "tool_choice", "function", "name")) is not None:
        body["tools"], body["tool_choice"] = only_tool(body, name), "required"


def for_llama_cpp_python(kind: Kind, body: Json) -> None:
    _as_llama_cpp_samplers(body)
    _developer_as_system(body)
    _copy(body, "mirostat", "mirostat_mode")
    if dig(body, "response_format", "type") == "json_schema":
        body["response_format"] = {"type": "json_object", "schema": _wanted_schema(body)}


def for_mistral(kind: Kind, body: Json) -> None:
    """It refuses every field that it does not know."""
    _rename(body, "max_completion_tokens", "max_tokens")
    _rename(body, "seed", "random_seed")
    _rename(body, "dimensions", "output_dimension")
    _developer_as_system(body)
    body.pop("stream_options", None)  # it always sends the usage
    if kind == "chat":
        messages = providers.without_in_messages(body["messages"], "reasoning", "reasoning_content")
        messages = providers.with_answered_results(providers.with_mistrals_ids(messages))
        body.pop("add_generation_prompt", None)
        body["messages"] = providers.with_prefix_mark(messages) if body.pop("continue_final_message", 0) else messages


def for_gemini(kind: Kind, body: Json) -> None:
    if kind == "chat":
        body["messages"] = providers.with_signatures_waived(body["messages"])


def _wanted_schema(body: Json) -> Json | None:
    if dig(body, "response_format", "type") not in ("json_object", "json_schema"):
        return None
    return dig(body, "response_format", "json_schema", "schema") or {"type": "object"}


def _developer_as_system(body: Json) -> None:
    """Many templates drop a message whose role they do not know."""
    if any(message["role"] == "developer" for message in body.get("messages") or ()):
        body["messages"] = [
            each | {"role": "system"} if each["role"] == "developer" else each for each in body["messages"]
        ]


def _as_llama_cpp_samplers(body: Json) -> None:
    _rename(body, "max_completion_tokens", "max_tokens")
    _copy(body, "repetition_penalty", "repeat_penalty")


def for_bundled(kind: Kind, body: Json) -> None:
    _rename(body, "max_completion_tokens", "max_tokens")
    _copy(body, "repeat_penalty", "repetition_penalty")


def for_tgi(kind: Kind, body: Json) -> None:
    for_bundled(kind, body)
    for field, neutral in _NEUTRAL_VALUES:  # it refuses or misreads these values
        if body.get(field) == neutral:
            del body[field]
    if isinstance(body.get("stop"), str):
        body["stop"] = [body["stop"]]
    if (wanted := body.get("response_format")) and "value" not in wanted:
        schema = _wanted_schema(body)
        del body["response_format"]
        if schema:
            body["response_format"] = {"type": "json", "value": schema}
    if kind == "chat":
        _developer_as_system(body)
        body["messages"] = without_empty_content(body["messages"])


def only_tool(body: Json, name: object) -> list[Json]:
    """The request's tools, down to the one that its `tool_choice` names."""
    if tools := [tool for tool in body.get("tools") or () if dig(tool, "function", "name") == name]:
        return tools
    raise bad_field("tool_choice", "names a function that is not among the tools")


def without_empty_content(messages: list[Json]) -> list[Json]:
    """Leaves out the empty content beside a message's calls. TGI would keep the content and lose the calls."""
    return [
        without(each, "content") if each.get("tool_calls") and not each.get("content") else each for each in messages
    ]


def low_to_high(effort: str) -> str:
    """The nearest of the three efforts that templates know."""
    return {"minimal": "low", "xhigh": "high", "max": "high"}.get(effort, effort)


def _as_vllm_samplers(body: Json) -> None:
    _copy(body, "repeat_penalty", "repetition_penalty")
    if body.get("top_k") == 0:
        body["top_k"] = -1  # SGLang and older vLLM know no other "off"


def _copy(body: Json, ours: str, theirs: str) -> None:
    if ours in body:
        body.setdefault(theirs, body[ours])


def _rename(body: Json, ours: str, theirs: str) -> None:
    if ours in body:
        body[theirs] = body.pop(ours)
