"""LiteLLM's config. It has an entry for each model on each server, where we have one for each server."""

import os
from collections import defaultdict
from types import MappingProxyType
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from llm_server.cli.importing.draft import Draft, some
from llm_server.protocol.jsonio import Json

# Provider -> its OpenAI-compatible address, and the variable from which LiteLLM reads its key.
HOSTED = MappingProxyType(
    {
        "openai": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
        "anthropic": ("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
        "gemini": ("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
        "mistral": ("https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
        "groq": ("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
        "openrouter": ("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
        "together_ai": ("https://api.together.xyz/v1", "TOGETHERAI_API_KEY"),
        "deepseek": ("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
        "cerebras": ("https://api.cerebras.ai/v1", "CEREBRAS_API_KEY"),
        "sambanova": ("https://api.sambanova.ai/v1", "SAMBANOVA_API_KEY"),
        "fireworks_ai": ("https://api.fireworks.ai/inference/v1", "FIREWORKS_AI_API_KEY"),
        "deepinfra": ("https://api.deepinfra.com/v1/openai", "DEEPINFRA_API_KEY"),
        "nvidia_nim": ("https://integrate.api.nvidia.com/v1", "NVIDIA_NIM_API_KEY"),
        "xai": ("https://api.x.ai/v1", "XAI_API_KEY"),
    }
)
# Engines that people run themselves -> the address that LiteLLM takes without an api_base.
OWN = MappingProxyType(
    {
        **dict.fromkeys(("ollama", "ollama_chat"), "http://localhost:11434"),
        **{name: f"${{{name.upper()}_API_BASE}}" for name in ("hosted_vllm", "lm_studio", "infinity", "xinference")},
        "llamafile": "http://127.0.0.1:8080",
    }
)
COMPATIBLE = ("openai_like", "custom_openai", "text-completion-openai", "litellm_proxy", "huggingface", "azure")
KINDS = MappingProxyType(
    {"embedding": "embedding", "rerank": "rerank", "image_generation": "image"}
    | {"audio_transcription": "transcription", "audio_speech": "speech"}
)
PRICES = MappingProxyType(
    {"input_cost_per_token": "input", "cache_read_input_token_cost": "cached", "output_cost_per_token": "output"}
)
REQUEST_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "max_tokens", "max_completion_tokens", "seed", "stop", "dimensions"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "reasoning_effort", "chat_template_kwargs"),
)
NEEDLESS = (
    *("routing_strategy", "routing_strategy_args", "num_retries", "max_retries", "retry_after", "retry_policy"),
    *("allowed_fails", "cooldown_time", "background_health_checks", "health_check_interval", "enable_pre_call_checks"),
    *("database_url", "store_model_in_db", "redis_host", "redis_port", "redis_password", "set_verbose", "telemetry"),
    *("turn_off_message_logging", "id", "stream", "api_version"),
)


class Deployment(NamedTuple):
    name: str  # that clients use
    model: str  # at the server
    server: Json  # as our backend's entry begins
    defaults: Json
    kind: str | None
    context: int | None
    slots: int | None
    prices: Json


def translate(theirs: Json, draft: Draft) -> None:
    variables = {name: str(value) for name, value in theirs.pop("environment_variables", {}).items()}
    theirs = _with_variables(theirs, variables)
    credentials = {each["credential_name"]: each["credential_values"] for each in theirs.pop("credential_list", ())}
    deployments = []
    for index, entry in enumerate(theirs.pop("model_list", ())):
        draft.reading = f"model_list[{index}]"
        entry["litellm_params"] |= credentials.get(entry["litellm_params"].pop("litellm_credential_name", None), {})
        if deployment := _deployment(entry, draft):
            deployments.append(deployment)
    _add_backends(deployments, draft)
    for section in ("general_settings", "litellm_settings", "router_settings"):
        draft.reading, settings = section, theirs.pop(section, {})
        _carry_settings(settings, draft)
        draft.leave_out(f"{section}.", settings, NEEDLESS)
    draft.leave_out("", theirs)
    draft.note("LiteLLM listened where its flags said. To keep that address, set `listen`, as in 0.0.0.0:4000.")


def _with_variables(value: Any, variables: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_variables(each, variables) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_variables(each, variables) for each in value]
    if not isinstance(value, str) or (name := value.removeprefix("os.environ/")) == value:
        return value
    return _with_variables(variables[name], {}) if name in variables else f"${{{name}}}"


def _deployment(entry: Json, draft: Draft) -> Deployment | None:
    params, info = entry.pop("litellm_params"), entry.pop("model_info", {})
    name, model = (os.path.expandvars(str(each)) for each in (entry.pop("model_name"), params.pop("model")))
    if "${" in name + model:
        draft.note(f"Left out {name} ({model}), which a variable names. Set that, and import again.")
        return None
    provider = params.pop("custom_llm_provider", None) or _provider_of(model)
    model = model.removeprefix(f"{provider}/")
    if (server := _server(provider, params)) is None:
        draft.leave_out("", {f"the provider {provider}, for want of an OpenAI-compatible address": True}, of=name)
        return None
    if provider in ("anthropic", "gemini") and "hosted" not in server:
        draft.note(f"The server of {name} must offer OpenAI's API. LiteLLM spoke {provider}'s own to it.")
    defaults = {field: params.pop(field) for field in REQUEST_FIELDS if field in params} | params.pop("extra_body", {})
    costs = {ours: params.pop(key, info.pop(key, None)) for key, ours in PRICES.items()}
    prices = {ours: round(float(cost) * 10**6, 6) for ours, cost in costs.items() if cost is not None}
    kind, context = KINDS.get(info.pop("mode", "")), info.pop("max_input_tokens", None)
    slots = params.pop("max_parallel_requests", None)
    for prefix, rest in (("litellm_params.", params), ("model_info.", info), ("model_list.", entry)):
        draft.leave_out(prefix, rest, NEEDLESS, of=name)
    return Deployment(name, model, server, defaults, kind, context, slots, prices)


def _provider_of(model: str) -> str:
    return model.partition("/")[0] if "/" in model else "anthropic" if model.startswith("claude") else "openai"


def _server(provider: str, params: Json) -> Json | None:
    url, key = params.pop("api_base", params.pop("base_url", None)), params.pop("api_key", None)
    headers = params.pop("extra_headers", {})
    if provider == "azure" and url:
        headers, key = headers | {"api-key": key or "${AZURE_API_KEY}"}, None
        server: Json = {"backend_url": url.rstrip("/").partition("/openai")[0] + "/openai/v1", "hosted": True}
    elif provider in HOSTED and not url:
        server, key = {"backend_url": HOSTED[provider][0], "hosted": True}, key or f"${{{HOSTED[provider][1]}}}"
    elif provider in OWN:
        server = {"backend_url": url or OWN[provider]} | ({"hosted": False} if str(url).startswith("https") else {})
    elif url and provider in (*HOSTED, *COMPATIBLE):
        server = {"backend_url": url}
    else:
        return None
    return server | ({"api_key": str(key)} if key else {}) | ({"headers": headers} if headers else {})


def _add_backends(deployments: list[Deployment], draft: Draft) -> None:
    names: dict[str, str] = {}  # ours, by the clients'
    first: dict[str, Deployment] = {}
    servers: defaultdict[tuple[str, str], list[Deployment]] = defaultdict(list)
    for each in deployments:
        if first.setdefault(each.name, each) is each:
            names[each.name] = _real_name(each, draft)
            draft.put("prices", names[each.name], value=each.prices or None)
        elif (each.defaults, each.prices) != (first[each.name].defaults, first[each.name].prices):
            draft.note(f"The deployments of {each.name} differ in defaults or prices. Those of the first hold for all.")
        url = each.server["backend_url"].rstrip("/").removesuffix("/v1")
        # An engine that is listed twice would get twice its slots, but a hosted API's keys each have their own rates.
        servers[url, str(each.server) if url.startswith("https") else ""].append(each)
    for (url, _), served in servers.items():
        backend = served[0].server | _models_of(served, names, draft)
        if sum(other == url for other, _ in servers) > 1:
            backend = {"name": f"{urlsplit(url).hostname}-{len(draft.config['cluster']) + 1}"} | backend
        if len({each.server.get("api_key") for each in served}) > 1:
            draft.note(f"The models {some(each.name for each in served)} share a server, and now the first one's key.")
        draft.config["cluster"].append(backend)


def _real_name(deployment: Deployment, draft: Draft) -> str:
    if "*" in deployment.model:
        if deployment.name != deployment.model:
            draft.note(f"The models behind {deployment.name} now go by their server's names, with no prefix.")
        draft.leave_out("litellm_params.", deployment.defaults, of=deployment.name)
        return deployment.name
    if "*" not in deployment.name:
        return draft.name_for(deployment.name, deployment.defaults)
    draft.add_alias(deployment.name, deployment.model, deployment.defaults)
    return deployment.model


def _models_of(served: list[Deployment], names: dict[str, str], draft: Draft) -> Json:
    """What a backend's entry says of its models."""
    models: dict[str, str] = {}
    for each in served:
        if "*" not in each.model and models.setdefault(names[each.name], each.model) != each.model:
            draft.note(f"{each.name} stood for several models of one server. It now stands for the first.")
    if models and (globs := [each.name for each in served if "*" in each.model]):
        draft.note(f"Left out {some(globs)}: a backend serves either the models that it names, or all.")
    contexts = {each.context for each in served}
    if len(contexts) > 1:
        for each in served:
            draft.leave_out("model_info.", {"max_input_tokens": each.context or ""}, of=each.name)
    said = {
        "models": list(models) if all(ours == theirs for ours, theirs in models.items()) else models,
        "kind": {names[each.name]: each.kind for each in served if each.kind},
        "context_length": contexts.pop() if len(contexts) == 1 else None,
        "concurrent_gens": max((each.slots for each in served if each.slots), default=None),
    }
    return {key: value for key, value in said.items() if value}


def _carry_settings(settings: Json, draft: Draft) -> None:
    if master_key := settings.pop("master_key", None):
        draft.config |= {"admin_key": str(master_key), "auth_required": True}
        draft.note("The master key is now admin_key, which cannot call models. Make a key for whoever used it so.")
    for name, target in settings.pop("model_group_alias", {}).items():
        draft.add_alias(name, target["model"] if isinstance(target, dict) else target)
    models = [model for backend in draft.config["cluster"] for model in backend.get("models", ())]
    fallbacks: Json = {"*": settings.pop("default_fallbacks")} if "default_fallbacks" in settings else {}
    for entry in settings.pop("fallbacks", ()):
        fallbacks |= entry
    for name, others in fallbacks.items():
        for model in models if name == "*" else [draft.real_name(name)]:
            if model in models:
                usable = [other for other in others if draft.real_name(other) in set(models) - {model}]
                draft.put("fallbacks", model, value=usable or None)
        draft.note("Fallbacks answer only for a model that is down, and only among the models that were carried over.")
    draft.put("default_model", value=settings.pop("completion_model", None))
    draft.put("timeouts", "plain_reply", value=settings.pop("request_timeout", settings.pop("timeout", None)))
    draft.put("timeouts", "first_token", value=settings.pop("stream_timeout", None))
    draft.put("limits", "body_mb", value=settings.pop("max_request_size_mb", None))
    draft.put("log_format", value="json" if settings.pop("json_logs", None) is True else None)
