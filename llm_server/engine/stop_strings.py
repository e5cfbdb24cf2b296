"""Cuts a reply at its first stop string, wherever the tokens divide it."""

from collections.abc import Iterable


class StopStrings:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    def feed(self, text: str) -> tuple[str, bool]:
        """The text that is now safe to send, and whether a stop string ended it."""
        pending = self._held + text
        found = [(start + len(stop), start) for stop in self._stops if (start := pending.find(stop)) >= 0]
        if found:
            self._held = ""
            return pending[: min(found)[1]], True
        safe = min((_start_of_partial_match(pending, stop) for stop in self._stops), default=len(pending))
        self._held = pending[safe:]
        return pending[:safe], False

    def flush(self) -> str:
        """The text held back because it might have begun a stop string."""
        held, self._held = self._held, ""
        return held


def _start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
