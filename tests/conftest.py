import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, settings

from tests.support.browser import chromium
from tests.support.scripted import ScriptedBackend
from tests.support.stack import Stack

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads spin against the other tests' processes

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        # Only root can install Chromium, so the default run must not need it.
        if "browser" in item.fixturenames and not item.get_closest_marker("opt_in"):
            item.add_marker(pytest.mark.large)
    # Files with slow tests go first, so that no worker is left with a long one at the end.
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session", autouse=True)
def _data_home(tmp_path_factory):
    """Servers keep notes in the user's data directory, even when data_dir is elsewhere."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data-home")))
        yield


class Rig:
    """Starts scripted backends and stacks, and stops them all afterwards."""

    def __init__(self, folders):
        self._folders = folders
        self._cleanup = contextlib.ExitStack()
        self.stacks = []

    def backend(self, *arguments, started=True, **options):
        backend = ScriptedBackend(*arguments, **options)
        self._cleanup.callback(backend.stop)
        return backend.start() if started else backend

    def stack(self, *backends, ready=True, **options):
        stack = Stack(self._folders.mktemp("stack"), backends, **options)
        self._cleanup.callback(stack.close)
        self.stacks.append(stack)
        return stack.wait_ready() if ready else stack

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()
        for stack in self.stacks:
            assert "Traceback" not in stack.logs, stack.logs


@pytest.fixture
def rig(tmp_path_factory):
    with Rig(tmp_path_factory) as rig:
        yield rig


@pytest.fixture(scope="module")
def module_rig(tmp_path_factory):
    with Rig(tmp_path_factory) as rig:
        yield rig


@pytest.fixture(scope="module")
def _shared(module_rig, request):
    backend = module_rig.backend(**getattr(request.module, "BACKEND", {}))
    return backend, module_rig.stack(backend, **{"slots": 2, **getattr(request.module, "SETTINGS", {})})


@pytest.fixture
def backend(_shared):
    """The scripted backend behind `stack`. A module's BACKEND holds its options."""
    _shared[0].forget()
    return _shared[0]


@pytest.fixture
def stack(_shared, backend):
    """One stack per module, with the module's SETTINGS. Every test must leave its counts at zero."""
    yield _shared[1].wait_ready()
    backend.forget()
    _shared[1].wait_idle()
    _shared[1].forget_visits()


@pytest.fixture(scope="module")
def browser():
    """A test that uses it counts as `large`."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def background():
    """Runs calls in threads: `background(function, ...)` gives a future."""
    pool = ThreadPoolExecutor(128)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)
