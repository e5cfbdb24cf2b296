"""Workers that joined the cluster by themselves."""

from llm_server.queue import keys
from llm_server.queue.link import Link
from llm_server.settings.model import Backend


def registered_backends(link: Link) -> list[Backend]:
    now = int(link.command("TIME")[0])
    return [Backend(backend_url=url.decode()) for url in link.command("ZRANGEBYSCORE", keys.REGISTERED, now, "+inf")]
