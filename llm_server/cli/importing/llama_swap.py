"""llama-swap's config. Each model becomes a backend that starts on demand, and groups become devices."""

import itertools
import re
import shlex
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from llm_server.cli.importing.draft import Draft
from llm_server.protocol.jsonio import Json

FIRST_PORT, LOAD_SECONDS = 5800, 120  # llama-swap's defaults
MOST_MODELS, LONGEST_TEXT = 500, 100_000
NEEDLESS = (
    *("logLevel", "logTimeFormat", "logToStdout", "logRequests", "metricsMaxInMemory", "captureBuffer", "store"),
    *("checkEndpoint", "includeAliasesInList", "use"),
)

Pair = frozenset[str]


def translate(theirs: Json, draft: Draft) -> None:
    models, macros = theirs.pop("models", {}), theirs.pop("macros", {})
    draft.reading = "models"
    if len(models) > MOST_MODELS:
        raise ValueError(f"at most {MOST_MODELS} can be imported")
    for name, model in sorted(models.items()):
        draft.reading = f"models.{name}"
        models[name] = _expanded(model, macros | model.pop("macros", {}) | {"MODEL_ID": name})
    draft.reading, theirs = "", _expanded(theirs, macros)
    ports = itertools.count(theirs.pop("startPort", FIRST_PORT))  # in the order of the names, as llama-swap gives them
    for name in sorted(name for name in models if "${PORT}" in _without_comments(models[name].get("cmd", ""))):
        models[name] = _expanded({"proxy": "http://localhost:${PORT}"} | models[name], {"PORT": next(ports)})
    draft.reading = "groups or matrix"
    devices, ttl = _devices(list(models), _may_run_together(theirs, draft)), theirs.pop("globalTTL", 0)
    for name, model in models.items():
        draft.reading = f"models.{name}"
        _add_model(name, model, devices[name], ttl, draft)
    for name, peer in theirs.pop("peers", {}).items():
        draft.reading = f"peers.{name}"
        _add_peer(name, peer, draft)
    keys = [{"name": f"key-{number}", "key": str(key)} for number, key in enumerate(theirs.pop("apiKeys", ()), 1)]
    draft.config |= {"keys": keys, "auth_required": True} if keys else {}
    draft.put("timeouts", "load", value=max(15, theirs.pop("healthCheckTimeout", LOAD_SECONDS)))
    draft.leave_out("", theirs, NEEDLESS)
    draft.note("llama-swap listened where its flags said. To keep that address, set `listen`, as in 0.0.0.0:8080.")


def _expanded(value: Any, macros: Json) -> Any:
    """With its macros filled in, and each `${env.NAME}` as our `${NAME}`. A macro may use an earlier one."""
    if isinstance(value, dict):
        return {str(_expanded(key, macros)): _expanded(each, macros) for key, each in value.items()}
    if isinstance(value, list):
        return [_expanded(each, macros) for each in value]
    for name, meaning in reversed(macros.items()):
        if value == f"${{{name}}}":
            value = meaning  # it keeps its type
        elif isinstance(value, str):
            text = str(meaning).lower() if isinstance(meaning, bool) else _without_comments(str(meaning))
            if len(value := value.replace(f"${{{name}}}", text)) > LONGEST_TEXT:
                raise ValueError(f"its macros make a value of over {LONGEST_TEXT} characters")
    return value.replace("${env.", "${") if isinstance(value, str) else value


def _without_comments(command: str) -> str:
    return "\n".join(line.strip() for line in command.splitlines() if line.strip()[:1] not in ("#", ""))


def _add_model(name: str, model: Json, devices: list[str], global_ttl: int, draft: Draft) -> None:
    if not model.get("cmd") or not model.get("proxy"):
        draft.note(f"Left out {name}, which has no `cmd`, or neither ${{PORT}} nor `proxy`.")
        return
    filters, can = model.pop("filters", {}), model.pop("capabilities", {})
    by_name = filters.pop("setParamsByID", {})
    always = filters.pop("setParams", {})
    real_name = draft.name_for(name, always | by_name.pop(name, {}))
    for alias in dict.fromkeys((*map(str, model.pop("aliases", ())), *by_name)):
        draft.add_alias(alias, real_name, always | by_name.get(alias, {}))
    if always or by_name or real_name != name:
        draft.note("setParams and setParamsByID are now defaults of aliases, which a request can override.")
    settings = (each.partition("=") for each in model.pop("env", ()))
    start = "\n".join([*(f"{key}={shlex.quote(value)}" for key, _, value in settings), model.pop("cmd")])
    if "${PID}" in (stop := _without_comments(model.pop("cmdStop", ""))):
        draft.leave_out("", {"cmdStop with ${PID}; the engine gets SIGTERM instead": True}, of=name)
    ttl, theirs = model.pop("ttl", -1), str(model.pop("useModelName", name))
    backend = {
        "name": name,
        "backend_url": model.pop("proxy"),
        "models": [real_name] if real_name == theirs else {real_name: theirs},
        "start": _without_comments(start),
        "stop": "" if "${PID}" in stop else stop,
        "devices": devices,
        "concurrent_gens": model.pop("concurrencyLimit", 0),
        "context_length": can.pop("context", 0),
        "kind": "rerank" if can.pop("reranker", False) else "",
    }
    idle_stop = (global_ttl if ttl == -1 else ttl) or None
    draft.config["cluster"].append({key: value for key, value in backend.items() if value} | {"idle_stop": idle_stop})
    for prefix, rest in (("filters.", filters), ("capabilities.", can), ("", model)):
        draft.leave_out(prefix, rest, NEEDLESS, of=name)


def _add_peer(name: str, peer: Json, draft: Draft) -> None:
    """A peer's model goes by PEER/MODEL, and by its own name where nothing else has that."""
    taken = {*draft.config.get("aliases", ()), *(model for each in draft.config["cluster"] for model in each["models"])}
    defaults, models = peer.get("filters", {}).pop("setParams", {}), {}
    for model in map(str, peer.pop("models")):
        models[draft.name_for(f"{name}/{model}", defaults)] = model
        if model not in taken:
            draft.add_alias(model, f"{name}/{model}")
    key = {"api_key": str(peer.pop("apiKey"))} if peer.get("apiKey") else {}
    draft.config["cluster"].append({"name": name, "backend_url": peer.pop("proxy"), "models": models} | key)
    draft.leave_out("filters.", peer.pop("filters", {}), of=name)
    draft.leave_out("", peer, of=name)


def _may_run_together(theirs: Json, draft: Draft) -> Callable[[str, str], bool]:
    routing = theirs.pop("routing", {})
    router = routing.pop("router", {})
    settings = router.pop("settings", {})
    draft.leave_out("routing.", routing | router | {"use": ""}, NEEDLESS)
    matrix = theirs.pop("matrix", settings.get("matrix") if router.get("use") == "matrix" else None)
    groups = theirs.pop("groups", settings.get("groups", {}))
    if matrix:
        pairs = _Matrix(matrix.pop("sets"), matrix.pop("vars", {})).pairs()
        draft.leave_out("matrix.", matrix)
        draft.note("Models that share no set of the matrix now share a device. Three may run if each two of them may.")
        return lambda one, other: frozenset((one, other)) in pairs
    group_of = {str(member): group for group in groups.values() for member in group.get("members", ())}
    ungrouped: Json = {}

    def may_run_together(one: str, other: str) -> bool:
        first, second = group_of.get(one, ungrouped), group_of.get(other, ungrouped)
        if first is second:
            return not first.get("swap", True)
        # If loading them in one order keeps both, there is room for both.
        orders = ((first, second), (second, first))
        return any(not new.get("exclusive", True) or old.get("persistent", False) for new, old in orders)

    return may_run_together


class _Sets(NamedTuple):
    """What an expression of the matrix says, without spelling its sets out, which could be very many."""

    models: frozenset[str]
    pairs: frozenset[Pair] = frozenset()  # that share a set


class _Matrix:
    def __init__(self, sets: Json, variables: Json) -> None:
        self._sets, self._variables = sets, variables
        self._known: dict[str, _Sets] = {}

    def pairs(self) -> set[Pair]:
        return {pair for name in self._sets for pair in self._named(name).pairs}

    def _named(self, name: str) -> _Sets:
        if name not in self._known:
            self._known[name] = self._any_of(deque([*re.findall(r"[&|()+]|[^\s&|()+]+", self._sets[name]), ")"]))
        return self._known[name]

    def _any_of(self, words: deque[str]) -> _Sets:
        """Reads up to and with the closing bracket."""
        choices = [self._one(words)]
        while (operator := words.popleft() if words else "") != ")":
            if operator not in ("&", "|"):
                raise ValueError("a set lacks an operator or a bracket")
            choices.append(self._one(words))
            if operator == "&":
                right, left = choices.pop(), choices.pop()
                across = map(frozenset, itertools.product(left.models, right.models))
                choices.append(_Sets(left.models | right.models, left.pairs.union(right.pairs, across)))
        return _Sets(
            frozenset().union(*(each.models for each in choices)), frozenset().union(*(each.pairs for each in choices))
        )

    def _one(self, words: deque[str]) -> _Sets:
        if (word := words.popleft() if words else "") == "(":
            return self._any_of(words)
        if word == "+":
            return self._named(words.popleft())
        return _Sets(frozenset([str(self._variables.get(word, word))]))


def _devices(models: list[str], may_run_together: Callable[[str, str], bool]) -> dict[str, list[str]]:
    """Few devices, such that two models share one exactly if they may not run together."""
    devices: dict[str, list[str]] = {model: [] for model in models}
    names = (f"gpu{number}" for number in itertools.count())
    for one, other in itertools.combinations(models, 2):
        if not may_run_together(one, other) and set(devices[one]).isdisjoint(devices[other]):
            sharing, name = [one, other], next(names)
            for model in models:
                if not any(model == each or may_run_together(model, each) for each in sharing):
                    sharing.append(model)
            for model in sharing:
                devices[model].append(name)
    return devices
