"""What a front keeps from one request, or one wait, to the next never goes stale."""

import time

import gevent

from llm_server.accounts.access import Access
from llm_server.accounts.identifier import Identifier
from llm_server.accounts.limits import limits_of
from llm_server.accounts.records import periods
from llm_server.accounts.records.keys_and_bans import KeysAndBans
from llm_server.queue.mailbox import Mailbox
from llm_server.queue.messages import MessageKind
from llm_server.settings.model import Settings


def test_a_callers_quotas_move_on_at_midnight(monkeypatch):
    settings = Settings.model_validate(
        {"keys": [{"name": "ann", "key": "k", "tokens_per_day": 5, "tokens_per_month": 9}]}
    )
    access = Access()
    access.apply(KeysAndBans())
    caller = Identifier(access, None).identify({}, settings, "k")

    def windows_at(now):
        monkeypatch.setattr(time, "time", lambda: now)
        return {limit.window for limit in limits_of(caller, caller.principal, settings, "tokens")}

    assert windows_at(periods.end_of("2026-03") - 1) == {"2026-03-31", "2026-03"}
    assert windows_at(periods.end_of("2026-03")) == {"2026-04-01", "2026-04"}


def test_a_wait_on_a_mailbox_that_has_timed_out_wakes_nobody_later():
    mailbox = Mailbox()
    assert mailbox.peek(0.001) is None
    mailbox.post(MessageKind.DATA, b"a")
    assert mailbox.take() == (MessageKind.DATA, b"a")
    assert gevent.spawn_later(0.01, lambda: "its own").get(timeout=20) == "its own"
    gevent.spawn_later(0.001, mailbox.post, MessageKind.END)
    assert mailbox.peek(20) is MessageKind.END
