import warnings

import pytest

from tests.backends.engines import ENGINES
from tests.conftest import Rig


@pytest.fixture(autouse=True)
def quiet_about_completions():
    """OpenAI's SDK calls /v1/completions deprecated."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="package")
def _cluster(tmp_path_factory):
    engines = {kind.name: kind().start() for kind in ENGINES}
    try:
        with Rig(tmp_path_factory) as rig:
            yield rig.stack(*(engine.entry() for engine in engines.values()), ready=False), engines
    finally:
        for engine in engines.values():
            engine.stop()


@pytest.fixture
def engines(_cluster):
    """One scripted engine of each kind, by name. Each serves a model of that name behind `proxy`."""
    return _cluster[1]


@pytest.fixture
def proxy(_cluster):
    stack, engines = _cluster
    yield stack.wait_ready()
    stack.wait_idle()
    for engine in engines.values():
        engine.forget()
        # A good reply, so that one test's faults do not count towards the next one's.
        stack.chat(model=engine.model, max_tokens=1)
        engine.forget()
