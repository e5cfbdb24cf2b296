"""Asks a running engine to load and unload models, or to sleep and wake.

Each call returns once it is done, and raises what an adapter's methods raise. The caller sets the deadline.
"""

import copy
import time
from urllib.parse import quote

from llm_server.backends.model_names import ModelNames
from llm_server.backends.reading import dig, models_in
from llm_server.backends.transport import Transport
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json

POLL_SECONDS = 0.05


class Swapper:
    """Loads and unloads models by the engine's own names, since it may hold some for which we have none.

    This base is for an engine with no such routes, which loads a model when a request names it.
    """

    def __init__(self, transport: Transport) -> None:
        self._names, self._transport = transport.names, copy.copy(transport)
        self._transport.names = ModelNames(None)

    def spell(self, model: str) -> str:
        """The engine's name for one of our models, as `loaded` gives it."""
        return self._names.theirs(model)

    def loaded(self) -> set[str] | None:
        """The models that hold memory. None if it does not say."""
        return None

    def load(self, model: str) -> None:
        return None

    def unload(self, model: str) -> None:
        return None

    def _wait_until_gone(self, model: str) -> None:
        while model in (self.loaded() or ()):
            time.sleep(POLL_SECONDS)

    def _entries(self, path: str, key: str, name_key: str) -> dict[str, Json]:
        return {entry[name_key]: entry for entry in models_in(self._transport.get(path), key, name_key)}


class LlamaCppRouter(Swapper):
    def loaded(self) -> set[str] | None:
        states = {name: dig(entry, "status", "value") for name, entry in self._models().items()}
        if not any(states.values()):  # a server of one model
            return None
        return {name for name, state in states.items() if state in ("loading", "loaded", "sleeping")}

    def load(self, model: str) -> None:
        if (loaded := self.loaded()) is None:
            return
        if model not in loaded:
            self._transport.post("/models/load", {"model": model})
        while (state := dig(entry := self._models().get(model), "status", "value")) in ("loading", "downloading"):
            time.sleep(POLL_SECONDS)
        if entry is None:
            raise ApiError(502, "the router does not list it; check the name under models")
        if state not in ("loaded", "sleeping"):
            raise ApiError(502, f"its server exited with status {dig(entry, 'status', 'exit_code')}")

    def unload(self, model: str) -> None:
        if model in (self.loaded() or ()):
            self._transport.post("/models/unload", {"model": model})
            self._wait_until_gone(model)

    def _models(self) -> dict[str, Json]:
        return self._entries("/v1/models", "data", "id")


class LlamaSwap(Swapper):
    def loaded(self) -> set[str]:
        return set(self._entries("/running", "running", "model"))

    def load(self, model: str) -> None:
        """Starts the model's server by passing it a request, whatever that then answers."""
        try:
            self._transport.read(f"/upstream/{quote(model)}/health")
        except ApiError:
            if model not in self.loaded():
                raise

    def unload(self, model: str) -> None:
        if model in self.loaded():
            self._transport.read(f"/api/models/unload/{quote(model)}", {}, method="POST")
            self._wait_until_gone(model)


class Ollama(Swapper):
    def spell(self, model: str) -> str:
        name = super().spell(model)
        return name if ":" in name.rpartition("/")[2] else f"{name}:latest"

    def loaded(self) -> set[str]:
        return set(self._entries("/api/ps", "models", "name"))

    def load(self, model: str) -> None:
        try:
            self._transport.post("/api/generate", {"model": model, "stream": False})
        except ApiError as error:
            if "does not support generate" not in error.message:
                raise
            self._transport.post("/api/embed", {"model": model})

    def unload(self, model: str) -> None:
        self._transport.post("/api/generate", {"model": model, "stream": False, "keep_alive": 0})
        self._wait_until_gone(model)


class VllmSleep:
    """Puts vLLM to sleep with its weights in RAM, and wakes it. Sleep ends running requests, so none may be left."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def is_asleep(self) -> bool | None:
        """None if it was started without the routes."""
        try:
            answer = self._transport.get("/is_sleeping").get("is_sleeping")
        except ApiError as error:
            if error.status not in (404, 405):
                raise
            return None
        return answer if isinstance(answer, bool) else None

    def sleep(self) -> None:
        self._switch("/sleep?level=1", True)

    def wake(self) -> None:
        self._switch("/wake_up", False)

    def _switch(self, path: str, to_sleep: bool) -> None:
        self._transport.read(path, {}, method="POST")
        while self.is_asleep() is not to_sleep:  # it may answer before it is done
            time.sleep(POLL_SECONDS)
