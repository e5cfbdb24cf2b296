import warnings

import pytest

from tests.engine.tiny_model import END, write_tiny_model
from tests.support.real_engines import bundled_engine


@pytest.fixture(autouse=True)
def quiet_about_completions():
    """OpenAI's SDK calls /v1/completions deprecated."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("random-model"))


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    """Follows a space with "Hé🙂,w✓rld" and then its end token."""
    says = [*" Hé🙂,w✓rld".encode(), END]
    return write_tiny_model(tmp_path_factory.mktemp("scripted-model"), says)


@pytest.fixture(scope="package")
def scripted_server(scripted_model):
    with bundled_engine("--model", scripted_model, "--model-names", "tiny,org/other", "--token-budget", 256) as server:
        yield server


@pytest.fixture(scope="package")
def endless_server(random_model):
    with bundled_engine("--model", random_model, "--slots", 2, "--token-budget", 1_000_000) as server:
        yield server
