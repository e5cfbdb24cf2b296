"""The simulator's store, on a real Redis with the real scripts. Only their clock is the simulator's."""

import hashlib
import json

import redis

from llm_server.queue import leader, recovery, redis_keys, wire
from llm_server.queue.messages import BackendFacts, BackendNotes, BackendReport, Listing, MessageKind, Verdict, Window
from llm_server.queue.scripts import script
from llm_server.scheduler import events
from llm_server.simulator.store import Cancel, ClusterChanged, Elected, Finished, NoLease, Run

UNLIMITED = 2**53


class RealStore:
    """`patches` are pairs of Lua texts: a fault to plant."""

    def __init__(self, client, clock, lease, deliver, patches=()):
        self.redis, self.clock, self.lease, self.deliver = client, clock, lease, deliver
        self.command = client.execute_command
        self._patches = [("local time = call('TIME')", "local time = {0, call('GET', 'now')}"), *patches]
        self._shas = {}
        self.lose_data()

    def lose_data(self):
        self.redis.flushall()
        self._read = {}  # each inbox's last entry

    def call(self, name, *arguments):
        if name not in self._shas:
            source = script(name).source
            for old, new in self._patches:
                source = source.replace(old, new)
            self._shas[name] = self.redis.script_load(source)
            assert self._shas[name] == hashlib.sha1(source.encode()).hexdigest()
        with self.redis.pipeline(transaction=False) as calls:
            calls.set("now", int(self.clock.now * 10**6)).evalsha(self._shas[name], 0, *arguments).xread(self._read)
            _, reply, inboxes = calls.execute(raise_on_error=False)
        for inbox, entries in inboxes if self._read else ():
            for self._read[inbox], fields in entries:
                for header, data in fields.items():
                    if (message := self._message(*header.split()[:2], data)) is not None:
                        self.deliver(inbox.decode().removeprefix(redis_keys.INBOX), message)
        if isinstance(reply, redis.ResponseError):
            raise NoLease if "NOLEASE" in str(reply) else reply
        return reply

    def _message(self, name, subject, data):
        kind, job, words = MessageKind(name), subject.decode(), data.decode().split(" ", 1)
        if kind is MessageKind.STARTED:
            return events.Start(job, words[0], "", json.loads(words[1].partition("\n")[0]))
        if kind is MessageKind.SHED:
            return events.Shed(job, None, json.loads(data.split(b"\n")[0]))
        if kind is MessageKind.ORDER:
            return events.Order(*json.loads(data))
        plain = {
            MessageKind.RUN: Run(job, words[0]),
            MessageKind.CANCEL: Cancel(job),
            MessageKind.PAUSE: events.Pause(job),
            MessageKind.END: Finished(job, words[0]),
            MessageKind.LOST: Finished(job, "lost"),
            MessageKind.ELECTED: Elected(data.decode()),
            MessageKind.DEPOSED: Elected(""),
            MessageKind.CLUSTER: ClusterChanged(),
            MessageKind.RECONCILE: None,
        }
        return plain[kind] if kind in plain else leader.event_in(kind, subject, data)

    @property
    def leader(self):
        return (self.redis.get(redis_keys.LEADER) or b"").decode()

    def state(self):
        return list(recovery.state_as_events(self))

    def _sweep(self):
        while self.call("sweep"):
            pass

    def join(self, process):
        self._read[(redis_keys.INBOX + process).encode()] = "0-0"
        self.call("join", process, int(self.lease * 1000), "epoch")
        self._sweep()

    def renew(self, process):
        if self.call("renew", process, int(self.lease * 1000)):
            self._sweep()

    def heartbeat(self, daemon):
        self.call("heartbeat", daemon, int(leader.SILENT_SECONDS * 1000), "")

    def tell_leader(self, charged):
        self.call("tell_leader", MessageKind.CHARGED.value, "-", json.dumps(charged.totals))

    def claim(self, daemon, may_take_over):
        wanted = [part for name, is_movable in may_take_over.items() for part in (name, int(is_movable))]
        return [name.decode() for name in self.call("claim", daemon, 10**9, *wanted)[0]]

    def report_backend(self, daemon, state):
        facts = BackendFacts(state.up, state.hosted, state.slots, "chat")
        listing = Listing(state.contexts, state.reserved, [], [], state.devices, state.overflow)
        notes = BackendNotes("", "", "", False, False, {}, {}, state.loads, None, None, state.seconds_per_request)
        notes = notes._replace(cache=state.cache, cache_counts=state.cache_counts)
        self.call("report_backend", daemon, state.id, *BackendReport(facts, listing, notes).encode(), 0)

    def report_residents(self, report):
        encoded = wire.write_residents(report.machine, report.obeyed, report.residents, self.clock.now)
        self.call("report_residents", report.daemon, encoded)

    def submit(self, front, job):
        windows = [
            part
            for each in job.limits
            if each.window
            for part in Window(
                each.counter,
                UNLIMITED if job.has_started_before or each.drains else each.amount,
                0,
                10**8,
                0,
                each.drains,
            )
        ]
        names = job.id, front, job.principal.user_scope, job.requirements.model
        return Verdict.decode(self.call("submit", *names, wire.write_job(job, 1), "payload", *windows)).used_up is None

    def commit(self, token, actions):
        return bool(self.call("commit", token, *(part for each in actions for part in leader.decision_for(each))))

    def finish(self, daemon, ending, ended):
        self.call("finish", daemon, ending.job, wire.write_ended(ended), f"end {ending.job} 1", ending.how)

    def cancel(self, front, job):
        self.call("cancel", front, job)

    def settle(self, request, quotas, used):
        self.call("settle", request, *wire.write_settled(quotas, used))
