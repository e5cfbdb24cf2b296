"""A reply that is not text events arrives in parts, which the front passes on unread."""


class Parts:
    """Holds the first parts back. While none has been passed on, a failed attempt can start over."""

    __slots__ = ("_held", "_size", "bytes_to_hold", "has_begun", "media_type")

    def __init__(self) -> None:
        self._held: list[bytes] = []
        self._size = 0
        self.bytes_to_hold = float("inf")
        self.has_begun = False  # some have been passed on
        self.media_type = "application/json"

    def add(self, part: bytes) -> list[bytes]:
        """Returns the parts that are now due."""
        self._held.append(part)
        self._size += len(part)
        if not self.has_begun and self._size <= self.bytes_to_hold:
            return []
        self.has_begun = True
        return self.take()

    def take(self) -> list[bytes]:
        held, self._held, self._size = self._held, [], 0
        return held
