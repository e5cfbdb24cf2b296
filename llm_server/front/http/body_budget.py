"""Bounds the request bodies that one front process holds, from their first byte until their reply ends."""

from llm_server.front.auth.caller import Caller
from llm_server.protocol.errors import ApiError
from llm_server.scheduler.limits import has_room_for_bytes
from llm_server.settings.model import MEGABYTE, Settings


class BodyBudget:
    def __init__(self) -> None:
        self._by_account: dict[str, int] = {}
        self._total = 0

    def hold(self, caller: Caller, size: int, settings: Settings) -> None:
        held, queue = self._by_account.get(caller.principal.account, 0) + size, settings.queue
        if held > queue.max_mb_per_client * MEGABYTE and not caller.is_system:
            message = f"Your open requests exceed {queue.max_mb_per_client:g} MB (queue.max_mb_per_client)."
            raise ApiError(429, message, "queue_limit_exceeded", retry_after=1)
        if not has_room_for_bytes(self._total + size, held, queue.max_mb * MEGABYTE):
            message = f"The server's {queue.max_mb:g} MB for requests are taken (queue.max_mb). Try again shortly."
            raise ApiError(429, message, "queue_full", retry_after=1)
        self._by_account[caller.principal.account] = held
        self._total += size

    def release(self, caller: Caller, size: int) -> None:
        self._total -= size
        if left := self._by_account.pop(caller.principal.account, 0) - size:
            self._by_account[caller.principal.account] = left
