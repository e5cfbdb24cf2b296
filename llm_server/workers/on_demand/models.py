"""The models inside an engine that swaps them itself."""

import contextlib
from collections.abc import Callable, Iterable

import gevent

from llm_server.backends.residency import Swapper
from llm_server.workers.faults import BACKEND_FAULTS
from llm_server.workers.on_demand.loadable import OBSERVE_SECONDS, Loadable, LoadFailed
from llm_server.workers.served_backend import ServedBackend


class SwappedModel(Loadable):
    """One model in its engine's memory."""

    def __init__(self, own_name: str, backend: ServedBackend, on_change: Callable[[], None]) -> None:
        """`own_name` is the engine's name for it."""
        label = f"the model {own_name!r} on backend {backend.config.label}"
        super().__init__(f"{backend.config.id}/{own_name}", label, ("memory",), on_change)
        self.models: frozenset[str] = frozenset()  # our names for it; none if someone else has loaded it
        self._own_name = own_name
        self._backend = backend

    def _load(self, seconds: float) -> None:
        try:
            with self._awaiting_engine(seconds):
                _swapper(self._backend).load(self._own_name)
        except LoadFailed:  # the engine would go on loading it
            with contextlib.suppress(*BACKEND_FAULTS):
                self._unload(OBSERVE_SECONDS)
            raise
        self._backend.check_now()  # only now does it tell this model's slots and context

    def _unload(self, seconds: float) -> None:
        with gevent.Timeout(seconds, TimeoutError):
            _swapper(self._backend).unload(self._own_name)


class SwappedModels:
    def __init__(self, backend: ServedBackend, on_change: Callable[[], None]) -> None:
        self.by_name: dict[str, SwappedModel] = {}  # the engine's
        self.is_known = False  # whether the engine has said what it has loaded
        self._backend = backend
        self._on_change = on_change

    def list_models(self, loaded: Iterable[str] = ()) -> None:
        backend = self._backend
        ours: dict[str, set[str]] = {name: set() for name in loaded}
        for model in backend.models:
            ours.setdefault(_swapper(backend).spell(model), set()).add(model)
        self.by_name = {name: each for name, each in self.by_name.items() if name in ours or each.state != "stopped"}
        for name in ours.keys() - self.by_name.keys():
            self.by_name[name] = SwappedModel(name, backend, self._on_change)
        for name, each in self.by_name.items():
            each.models = frozenset(ours.get(name, ()))

    def observe(self) -> None:
        """Follows what the engine has loaded or dropped by itself. Raises a backend's fault."""
        before = {name: each.changes for name, each in self.by_name.items()}
        with gevent.Timeout(OBSERVE_SECONDS, TimeoutError):
            loaded = _swapper(self._backend).loaded()
        self.list_models(loaded or ())
        for name, each in self.by_name.items():
            if loaded is not None and each.changes == before.get(name, 0):
                if each.state == "stopped" and name in loaded:
                    each.enter("ready")
                elif each.state == "ready" and name not in loaded:
                    each.enter("stopped")
        if not self.is_known:
            self.is_known = True
            self._on_change()

    def forget(self) -> None:
        """The engine is gone, and its models with it."""
        self.is_known = False
        for each in self.by_name.values():
            if each.state == "ready":
                each.enter("stopped")


def _swapper(backend: ServedBackend) -> Swapper:
    assert backend.adapter is not None
    return backend.adapter.swapper()
