"""A reply that is not text events arrives in parts, which the front passes on unread."""

JSON_BYTES_TO_HOLD = 4 * 2**20


class Parts:
    """Holds the start of a JSON reply back. While nothing has been passed on, a failed attempt can start over."""

    __slots__ = ("_held", "_size", "has_begun", "holds_all", "media_type")

    def __init__(self) -> None:
        self._held: list[bytes] = []
        self._size = 0
        self.holds_all = True  # for a caller that wants the reply in one piece
        self.has_begun = False  # some have been passed on
        self.media_type = "application/json"

    def add(self, part: bytes) -> list[bytes]:
        """Returns the parts that are now due."""
        self._held.append(part)
        self._size += len(part)
        may_wait = self.media_type.startswith("application/json") and self._size <= JSON_BYTES_TO_HOLD
        if self.holds_all or (may_wait and not self.has_begun):
            return []
        self.has_begun = True
        return self.take()

    def take(self) -> list[bytes]:
        held, self._held, self._size = self._held, [], 0
        return held

    def start_over(self) -> None:
        self.take()
        self.media_type = "application/json"
