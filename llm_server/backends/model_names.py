"""Our names for a backend's models, and the engine's. Adapters use ours throughout, and the transport translates."""

from collections.abc import Iterable, Mapping

from llm_server.protocol.jsonio import Json


class ModelNames:
    def __init__(self, mapping: Mapping[str, str] | None) -> None:
        self._theirs = {ours: theirs for ours, theirs in (mapping or {}).items() if ours != theirs}
        self._unchanged = {ours.removesuffix(":latest") for ours in mapping or () if ours not in self._theirs}

    def theirs(self, name: str) -> str:
        return self._theirs.get(name, name)

    def outgoing(self, body: Json) -> Json:
        """A request as the engine must get it."""
        is_renamed = self._theirs and isinstance(body.get("model"), str) and body["model"] in self._theirs
        return {**body, "model": self._theirs[body["model"]]} if is_renamed else body

    def incoming(self, entries: Iterable[Json], field: str) -> list[Json]:
        """The engine's list of models, each under every name that we have for it. `field` holds an entry's name."""
        renamed = []
        for entry in entries:
            listed = entry[field]
            ours = [name for name, theirs in self._theirs.items() if listed in (theirs, f"{theirs}:latest")]
            renamed += [entry | {field: name} for name in ours]
            if listed not in self._theirs and (not ours or listed.removesuffix(":latest") in self._unchanged):
                renamed.append(entry)
        return renamed
