"""Two fronts (the second with two web processes), two daemons, eight engines (one joined) and Redis under Sentinel."""

import threading
from urllib.parse import urlsplit

import psutil

from bench.link import Link
from tests.failures.chaos import other_endpoints
from tests.failures.chaos.on_demand import SWAP_WAIT, OnDemand
from tests.failures.sentinels import SentinelGroup
from tests.failures.stories import SECRET, Engine, read_call
from tests.support.joining import JOIN_TOKENS, start_worker
from tests.support.stack import Stack
from tests.support.waiting import wait_until

SLOTS = 4
MODEL = "m"
FRAGILE = "fragile"  # it has one engine, and falls back to MODEL
TERMS = {
    "keyed": {"tokens_per_month": 10**9},
    "urgent": {"priority": 1},  # its requests pause others
    "member": {"group": "class"},
    "private": {"group": "class", "overflow": False},
    "shared": {"per_user": True, "each_user": {"tokens_per_day": 300}},
}
KEYS = {name: f"key-{SECRET}-of-the-chaos-run-{name}" for name in TERMS}
PASSED_ON = {"unknown_field": {"kept": [1]}}
REFUSAL = {"message": "refused", "type": "as_asked"}
SECONDS_TO_FILL = 30
LONGEST_HOLD_SECONDS = 6  # of one answer while the slots fill. It must stay under timeouts.first_token


class WatchedEngine(Engine):
    """Checks each request that it gets, and keeps none."""

    def __init__(self, cluster, **options):
        self._cluster = cluster
        self.answered = 0
        self.trouble = None  # while there is one: a function of a call, run before each token
        super().__init__(**options, pace=0.005)

    def forget(self):
        super().forget()
        self.script = self._answer
        self.before_token = lambda call, number: self.trouble and self.trouble(call)

    def count_open(self):
        with self.lock:
            return sum(
                call.is_open and not call.proxy_has_left and call.port not in self._cluster.frozen_ports
                for call in self.open
                if hasattr(call, "port")
            )

    def _answer(self, call):
        cluster, call.port = self._cluster, call._handler.client_address[1]
        self.calls, self.gets = [], []
        is_text = call.path not in other_endpoints.PATHS
        cluster.seen.add(name := read_call(call)[0] if is_text else other_endpoints.name_in(call))
        self.answered += 1
        if self is cluster.hosted and name.endswith(("-private", "-batch")):
            cluster.violations.append(f"{name} was sent to the hosted API")
        if self is cluster.joined and name.endswith("-private"):
            cluster.violations.append(f"{name} was sent to the joined worker")
        if (count := self.count_open()) > SLOTS:
            cluster.violations.append(f"an engine of {SLOTS} slots had {count} requests open")
        if "id_slot" in call.body:
            cluster.violations.append("an engine was sent id_slot")
        if "temperature" in call.body and call.text.startswith(SECRET) and not PASSED_ON.items() <= call.body.items():
            cluster.violations.append("an unknown field was dropped")
        if self is not cluster.fragile:
            call.wait(cluster.engines_may_answer, LONGEST_HOLD_SECONDS)
        if not is_text:
            self.before_token(call, 0)
            return other_endpoints.answer(call)
        if call.body.get("refuse"):
            return call.json({"error": REFUSAL}, 400)
        return self.tell(call)


class Cluster:
    def __init__(self, folder, lease):
        self.lease = lease
        self.violations = []
        self.seen = set()  # the stories that reached an engine
        self.frozen_ports = set()  # a frozen daemon's connections are the one exception to an engine's limit
        self.engines_may_answer = threading.Event()
        self.engines_may_answer.set()
        self.engines = [
            WatchedEngine(self, models=[MODEL, *other_endpoints.KINDS], **options).start()
            for options in ({"echoes": True}, {}, {"owner": "llamacpp"})
        ]
        self.joined = WatchedEngine(self, models=[MODEL]).start()
        self.fragile = WatchedEngine(self, models=[FRAGILE], owner="llamacpp").start()
        self.hosted = WatchedEngine(self, models=[MODEL]).start()
        kinds = {MODEL: "chat", **other_endpoints.KINDS}
        at_home = [{"backend_url": engine.url, "concurrent_gens": SLOTS, "kind": kinds} for engine in self.engines]
        hosted = {"backend_url": self.hosted.url, "concurrent_gens": 1, "overflow_after": 0.5}
        self.on_demand = OnDemand(folder, self.violations)
        self.redis = SentinelGroup(folder)
        self.stack = Stack(
            folder,
            [*at_home, self.fragile, hosted, *self.on_demand.entries],
            slots=SLOTS,
            fronts=1,
            daemons=2,
            redis=self.redis,
            keys=[{"name": name, "key": KEYS[name], **terms} for name, terms in TERMS.items()],
            groups=[{"name": "class", "weight": 2, "tokens_per_day": 10**9}],
            fallbacks={FRAGILE: [MODEL]},
            auth_required=False,
            join_tokens=JOIN_TOKENS,
            responses={"max_mb": 3},  # so that they stay within what Redis may grow by
            default_model=MODEL,
            scheduler={"swap_wait": SWAP_WAIT},
            limits={"requests_per_minute": 10**9},  # its headers tell which requests were accepted
            timeouts={"lease": lease, "first_token": 10, "plain_reply": 10, "between_tokens": 3, "keep_alive": 2},
        )
        self.stack.add_front(web_processes=2)
        self.engines.append(self.joined)
        self.link = Link(urlsplit(self.stack.url).port)  # the worker's way to a front
        flags = ("--slots", SLOTS, "--drain", 0.3)
        self.worker = start_worker(folder, self.link.url, self.joined.url, "spare", *flags)
        self.data_losses = 0  # odd while Redis may be losing data
        self.front_kills = 0  # odd while the second front is dead

    def is_working(self, daemon):
        calling = {getattr(call, "port", None) for engine in self.engines for call in engine.open if call.is_open}
        return bool(calling & _ports_of(daemon))

    def excuse_connections(self, daemon):
        self.frozen_ports = _ports_of(daemon)

    def excused_calls(self):
        engines = (*self.engines, self.fragile, self.hosted)
        return [call for engine in engines for call in engine.open if getattr(call, "port", None) in self.frozen_ports]

    def check_every_slot_fills(self):
        """With more clients than slots and engines that hold their answers, a lost or idle slot shows."""
        self.stack.wait_ready()
        self.engines_may_answer.clear()
        try:
            full = [SLOTS] * len(self.engines)
            wait_until(lambda: [engine.count_open() for engine in self.engines] == full, "", SECONDS_TO_FILL)
        except AssertionError:
            counts = [engine.count_open() for engine in self.engines]
            self.violations.append(f"slots stayed idle while requests waited: {counts}, {self.stack.backends()}")
        finally:
            self.engines_may_answer.set()

    def megabytes(self):
        """Of the first front and the first daemon, which no fault kills."""
        front, daemon = (psutil.Process(group[0].popen.pid) for group in (self.stack.fronts, self.stack.daemons))
        sizes = {
            "front": sum(worker.memory_info().rss for worker in front.children()),
            "daemon": daemon.memory_info().rss,
            "redis": self.redis.client.info("memory")["used_memory_dataset"],
        }
        return {name: round(size / 2**20, 1) for name, size in sizes.items()}

    def close(self):
        self.worker.kill()
        self.link.close()
        self.stack.close()
        for engine in (*self.engines, self.fragile, self.hosted):
            engine.stop()


def _ports_of(process):
    return {link.laddr.port for link in psutil.Process(process.popen.pid).net_connections("tcp")}
