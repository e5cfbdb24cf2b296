"""The jobs that a daemon was sent ahead, each to start in the slot of the job that it is behind."""

import time
from typing import NamedTuple

from llm_server.protocol.errors import ApiError
from llm_server.queue.messages import Assignment, Failure, MessageKind
from llm_server.queue.replies import ReplyChannel

LONGEST_WAIT_SECONDS = 0.25  # the job ahead has then proved long, and another slot may be free
HANDED_BACK = Failure(ApiError(503, "The request did not get the slot that it was sent for."), "handed_back")


def hand_back(channel: ReplyChannel) -> None:
    """Ends a job that never began, at no cost. Its front queues it again."""
    channel.finish(0, (MessageKind.ERROR, HANDED_BACK.encode()))


class Prefetched(NamedTuple):
    job: bytes
    assignment: Assignment
    channel: ReplyChannel
    arrived: float


class PrefetchedJobs:
    def __init__(self) -> None:
        self._behind: dict[bytes, Prefetched] = {}  # by the job ahead

    @property
    def jobs(self) -> set[bytes]:
        return {each.job for each in self._behind.values()}

    def add(self, ahead: bytes, job: bytes, assignment: Assignment, channel: ReplyChannel) -> None:
        self._behind[ahead] = Prefetched(job, assignment, channel, time.monotonic())

    def take(self, ahead: bytes) -> Prefetched | None:
        return self._behind.pop(ahead, None)

    def hand_back(self, ahead: bytes) -> None:
        """Hands back any job that is behind this one."""
        if prefetched := self.take(ahead):
            hand_back(prefetched.channel)

    def cancel(self, job: bytes) -> None:
        for ahead in [ahead for ahead, each in self._behind.items() if each.job == job]:
            self.hand_back(ahead)

    def watch(self, now: float) -> None:
        for ahead in [ahead for ahead, each in self._behind.items() if now - each.arrived > LONGEST_WAIT_SECONDS]:
            self.hand_back(ahead)
