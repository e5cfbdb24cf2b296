"""The turns of the models inside an engine that swaps them itself."""

from collections.abc import Callable, Iterable

import gevent

from llm_server.backends.residency import Swapper
from llm_server.workers.on_demand.turn import OBSERVE_SECONDS, Turn
from llm_server.workers.served_backend import ServedBackend


class ModelTurn(Turn):
    """One model's turn in its engine's memory, under the engine's own name for it."""

    def __init__(self, name: str, backend: ServedBackend, on_change: Callable[[], None]) -> None:
        super().__init__(name, f"the model {name!r} on backend {backend.config.label}", ("memory",), on_change)
        self.models: frozenset[str] = frozenset()  # our names for it; none if someone else has loaded it
        self._backend = backend

    def _load(self, seconds: float) -> None:
        with gevent.Timeout(seconds, TimeoutError):
            _swapper(self._backend).load(self.name)
        self._backend.check_afresh()  # only now does it tell this model's slots and context

    def _unload(self, seconds: float) -> None:
        with gevent.Timeout(seconds, TimeoutError):
            _swapper(self._backend).unload(self.name)


class ModelTurns:
    def __init__(self, backend: ServedBackend, on_change: Callable[[], None]) -> None:
        self.turns: dict[str, ModelTurn] = {}
        self.is_known = False  # whether the engine has said what it has loaded
        self._backend = backend
        self._on_change = on_change

    def list_models(self, loaded: Iterable[str] = ()) -> None:
        backend = self._backend
        ours: dict[str, set[str]] = {name: set() for name in loaded}
        for model in backend.models:
            ours.setdefault(_swapper(backend).spell(model), set()).add(model)
        self.turns = {name: turn for name, turn in self.turns.items() if name in ours or turn.state != "stopped"}
        for name in ours.keys() - self.turns.keys():
            self.turns[name] = ModelTurn(name, backend, self._on_change)
        for name, turn in self.turns.items():
            turn.models = frozenset(ours.get(name, ()))

    def observe(self) -> None:
        """Follows what the engine has loaded or dropped by itself. Raises a backend's fault."""
        before = {name: turn.changes for name, turn in self.turns.items()}
        with gevent.Timeout(OBSERVE_SECONDS, TimeoutError):
            loaded = _swapper(self._backend).loaded()
        self.list_models(loaded or ())
        for name, turn in self.turns.items():
            if loaded is not None and turn.changes == before.get(name, 0):
                if turn.state == "stopped" and name in loaded:
                    turn.enter("ready")
                elif turn.state == "ready" and name not in loaded:
                    turn.enter("stopped")
        if not self.is_known:
            self.is_known = True
            self._on_change()

    def forget(self) -> None:
        """The engine is gone, and its models with it."""
        self.is_known = False
        for turn in self.turns.values():
            if turn.state in ("ready", "yielding"):
                turn.enter("stopped")


def _swapper(backend: ServedBackend) -> Swapper:
    assert backend.adapter is not None
    return backend.adapter.swapper()
