"""A sorted set, as Redis has them."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

Member = TypeVar("Member", str, int)


class Ranking(Generic[Member]):
    """Members in the order of their scores, then of their names. Taking the first costs the same at any size."""

    __slots__ = ("_entries", "_start", "scores")

    def __init__(self) -> None:
        self.scores: dict[Member, Any] = {}
        self._entries: list[tuple[Any, Member]] = []
        self._start = 0  # entries before it have been removed

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Member]:
        return (self._entries[index][1] for index in range(self._start, len(self._entries)))

    def put(self, member: Member, score: Any) -> None:
        """Adds or moves a member."""
        self.remove(member)
        self.scores[member] = score
        insort(self._entries, (score, member), self._start)

    def remove(self, member: Member) -> bool:
        """Returns whether it was there."""
        if member not in self.scores:
            return False
        index = bisect_left(self._entries, (self.scores.pop(member), member), self._start)
        if index > self._start:
            del self._entries[index]
        elif index < len(self.scores):
            self._start += 1
        else:
            del self._entries[: index + 1]
            self._start = 0
        return True

    def first(self) -> Member:
        return self._entries[self._start][1]

    def last(self) -> Member:
        return self._entries[-1][1]

    def rank(self, member: Member) -> int | None:
        """How many come before it."""
        if member not in self.scores:
            return None
        return bisect_left(self._entries, (self.scores[member], member), self._start) - self._start
