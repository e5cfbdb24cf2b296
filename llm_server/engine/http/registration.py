"""Keeps the engine registered with a FastChat controller."""

import asyncio
import json
import logging
import socket
from collections.abc import Callable
from ipaddress import ip_address
from typing import Any

import aiohttp
from yarl import URL

log = logging.getLogger(__name__)

RETRY_SECONDS = 2.0
CALL_SECONDS = 10


class Refused(Exception):
    """The controller answered, but not as one that accepts the worker."""


class Registration:
    def __init__(
        self,
        controller: URL,
        own_address: URL,
        key: str | None,
        status: Callable[[], dict[str, object]],
        interval: float,
    ) -> None:
        self._controller = controller
        # FastChat sets no headers, so the key can reach the worker only as part of its address.
        self._own_address = own_address.with_user("engine").with_password(key) if key else own_address
        self._status = status
        self._interval = interval
        self._worker_name: str | None = None
        self._last_report = ""

    async def run(self) -> None:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=CALL_SECONDS)) as session:
            while True:
                try:
                    await self._keep_registered(session)
                except (Refused, aiohttp.ClientError, OSError, ValueError) as error:
                    # Another error's text may quote the URL, key and all.
                    reason = error if isinstance(error, Refused) else type(error).__name__
                    self._report(logging.WARNING, f"Not registered with %s ({reason}); trying again")
                    await asyncio.sleep(min(RETRY_SECONDS, self._interval))
                else:
                    self._report(logging.INFO, "Registered with %s")
                    await asyncio.sleep(self._interval)

    async def _keep_registered(self, session: aiohttp.ClientSession) -> None:
        if self._worker_name:
            beat = {"worker_name": self._worker_name, "queue_length": self._status()["queue_length"]}
            answer = json.loads(await self._call(session, "receive_heart_beat", beat))
            if isinstance(answer, dict) and answer.get("exist"):
                return
        name = str(await asyncio.to_thread(_reachable_address, self._own_address, self._controller)).rstrip("/")
        greeting = {"worker_name": name, "check_heart_beat": True, "worker_status": self._status(), "multimodal": False}
        await self._call(session, "register_worker", greeting)
        self._worker_name = name

    async def _call(self, session: aiohttp.ClientSession, route: str, body: dict[str, Any]) -> bytes:
        async with session.post(self._controller / route, json=body, allow_redirects=False) as response:
            if response.status in (401, 403):
                raise Refused(f"HTTP {response.status}; give its registration key as in http://worker:KEY@host:port")
            if response.status != 200:
                raise Refused(f"HTTP {response.status}")
            return await response.read()

    def _report(self, level: int, message: str) -> None:
        """Only a change is logged, so an absent controller does not fill the log."""
        if message != self._last_report:
            self._last_report = message
            log.log(level, message, self._controller.with_user(None))


def _reachable_address(own: URL, controller: URL) -> URL:
    """An engine that listens on every interface gives the one that leads to the controller."""
    if own.host not in ("0.0.0.0", "::"):
        return own
    family = socket.AF_INET6 if ip_address(own.host).version == 6 else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((controller.host, controller.port))  # sends nothing
        return own.with_host(route.getsockname()[0])
