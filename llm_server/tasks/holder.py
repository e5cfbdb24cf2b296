"""The fence round a task. Its record names its holder, and nobody else can change it, or charge for its work."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar

import gevent

from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.tasks.records import Entry, Records, Task
from llm_server.telemetry.outcome import Outcome

T = TypeVar("T", bound=Task)
R = TypeVar("R")

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 4


class TakenOver(Exception):
    """The task's record names another holder, or is gone."""


def new_holder() -> str:
    return secrets.token_hex(6)


class Holder(Generic[T]):
    """Its methods raise TakenOver or RecordsUnavailable."""

    def __init__(self, records: Records, task: T) -> None:
        self.task = task  # as it last saw it
        self.name = task.holder
        self._records = records

    @classmethod
    def seize(cls, records: Records, task: T, **changes: Any) -> Self:
        """Takes an unfinished task from whoever has it."""

        def seized(latest: T) -> T:
            if latest.is_finished:
                raise TakenOver
            return dataclasses.replace(latest, holder=new_holder(), **changes)

        if (held := records.change(type(task), task.id, seized)) is None:
            raise TakenOver
        return cls(records, held)

    def confirm(self) -> T:
        """The task as it stands."""
        self.task = self._ours(self._records.get(type(self.task), self.task.id))
        return self.task

    def change(
        self,
        edit: Callable[[T], T],
        adding: Sequence[Entry] = (),
        owed: Callable[[T], Sequence[Outcome]] = lambda _: (),
    ) -> None:
        changed = self._records.change(type(self.task), self.task.id, lambda task: edit(self._ours(task)), adding, owed)
        self.task = self._ours(changed)

    def set(self, **fields: Any) -> None:
        self.change(lambda task: dataclasses.replace(task, **fields))

    def patiently(self, step: Callable[[], R], on_fault: Callable[[OSError], object] = lambda _: None) -> R:
        """Repeats a step until neither the folder nor the records fail it, or the task is no longer ours."""
        pause = FIRST_PAUSE_SECONDS
        while True:
            with contextlib.suppress(RecordsUnavailable):
                try:
                    return step()
                except OSError as error:
                    self.confirm()
                    on_fault(error)
            gevent.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def _ours(self, task: T | None) -> T:
        if task is None or task.holder != self.name:
            raise TakenOver
        return task
