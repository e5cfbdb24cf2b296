import pytest

from tests.support.joining import JOIN_TOKENS, start_worker, wait_joined

ADMIN_KEY = "admin-key-for-the-tests-of-joining"


@pytest.fixture(scope="module")
def site(module_rig, request):
    """A proxy with no backend of its own."""
    settings = {"join_tokens": JOIN_TOKENS, "admin_key": ADMIN_KEY, **getattr(request.module, "SETTINGS", {})}
    return module_rig.stack(**settings)


@pytest.fixture
def join():
    """Starts workers, and kills them afterwards."""
    workers = []

    def start(stack, engine, name, *flags, url=None, wait="lab", **options):
        """`wait` is the token's name, or None not to wait until it is up."""
        worker = start_worker(stack.folder, url or stack.url, getattr(engine, "url", engine), name, *flags, **options)
        workers.append(worker)
        return wait_joined(stack, worker, f"{wait}/{name}") if wait else worker

    yield start
    for worker in workers:
        worker.kill()
    for worker in workers:
        assert "Traceback" not in worker.log, worker.log
