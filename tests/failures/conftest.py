import pytest

from tests.failures.stories import Engine
from tests.support.installs import conda_env

pytest.register_assert_rewrite("tests.failures.audience")


OTHER_SERVERS = {
    "redis-7": ("redis-server=7.0", "redis-server"),
    "redis-8": ("redis-server=8", "redis-server"),
    "valkey": ("valkey-server", "valkey-server"),
}
LARGE = [pytest.mark.large, pytest.mark.timeout(900)]


@pytest.fixture(params=["installed", *(pytest.param(name, marks=LARGE) for name in OTHER_SERVERS)])
def program(request):
    """The Redis server to run. None is the installed one."""
    if request.param not in OTHER_SERVERS:
        return None
    package, name = OTHER_SERVERS[request.param]
    return conda_env(request.param, package) / "bin" / name


@pytest.fixture
def engine():
    """Starts an `Engine` each time that it is called."""
    started = []

    def start(**options):
        started.append(Engine(**options).start())
        return started[-1]

    yield start
    for running in started:
        running.stop()
