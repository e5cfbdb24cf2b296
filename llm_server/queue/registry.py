"""Workers that joined the cluster by themselves."""

from llm_server.protocol import jsonio
from llm_server.queue.link import Link
from llm_server.settings.model import Backend

MAX_WORKERS = 256
LONGEST_SILENCE_SECONDS = 135  # three of a stock FastChat worker's beats


def register(link: Link, worker: Backend) -> bool:
    """False if there is no room."""
    return _register(link, worker, is_registration=True)


def beat(link: Link, worker: Backend) -> bool:
    """False if the worker must register again."""
    return _register(link, worker, is_registration=False)


def _register(link: Link, worker: Backend, is_registration: bool) -> bool:
    limits = (int(link.lease_seconds * 1000), LONGEST_SILENCE_SECONDS * 1000, MAX_WORKERS)
    return bool(link.call("register_worker", worker.id, worker.backend_url, int(is_registration), *limits))


class Registry:
    """A daemon's view. It puts the registrations back if Redis loses them, as the next beats may be far off."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._records: list[bytes] = []
        self._read_as = ""

    def backends(self) -> list[Backend]:
        process = self._link.process
        self._records = self._link.call(
            "list_workers", MAX_WORKERS, *(self._records if process != self._read_as else ())
        )
        self._read_as = process
        return [Backend(backend_url=jsonio.loads(record)["url"]) for record in self._records[1::2]]
