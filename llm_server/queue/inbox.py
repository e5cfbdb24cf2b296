"""One stream per process, read by one greenlet.

An entry's fields are pairs of a header and data; see `messages`.
"""

from collections.abc import Callable
from types import MappingProxyType
from typing import NoReturn

import gevent
from redis.connection import AbstractConnection

from llm_server.queue import redis_keys
from llm_server.queue.connection import write
from llm_server.queue.messages import MessageKind

Receiver = Callable[[MessageKind, bytes, int, bytes], None]  # kind, job, sequence, data. It must not block.

ENTRIES_PER_READ = 256
READS_PER_TRIM = 64
_KINDS = MappingProxyType({kind.value: kind for kind in MessageKind})  # several times quicker than MessageKind()
_RECONCILE = MessageKind.RECONCILE


def read_forever(connection: AbstractConnection, process: str, block_seconds: float, receive: Receiver) -> NoReturn:
    inbox, last_id, untrimmed = redis_keys.INBOX + process, b"0-0", 0
    read = ("XREAD", "COUNT", ENTRIES_PER_READ, "BLOCK", int(block_seconds * 1000), "STREAMS", inbox)
    while True:
        commands: list[tuple[object, ...]] = [(*read, last_id)]
        if untrimmed >= READS_PER_TRIM:
            commands.insert(0, ("XTRIM", inbox, "MINID", last_id))
            untrimmed = 0
        write(connection, commands)
        for _ in commands:
            reply = connection.read_response()
        for entry_id, fields in reply[0][1] if reply else ():
            last_id, pieces = entry_id, iter(fields)
            for header, data in zip(pieces, pieces, strict=True):
                name, job, sequence = header.split()
                kind = _KINDS[name]
                if kind is _RECONCILE:  # comes with every renewal, so no prompt or reply lingers in a quiet inbox
                    untrimmed = READS_PER_TRIM
                receive(kind, job, int(sequence), data)
        untrimmed += 1
        for _ in range(2):  # whoever has been woken goes before the next read, and so does the outbox that they fill
            gevent.sleep(0)
