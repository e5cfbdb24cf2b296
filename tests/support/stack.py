"""A whole proxy for a test: real Redis, real gunicorn fronts and real daemons."""

import dataclasses

import openai
import requests
import yaml

from llm_server.queue import cluster, redis_keys
from llm_server.queue.reader import eval_off_link
from tests.support.processes import LLM_SERVER, Process, RedisServer
from tests.support.waiting import free_port, wait_until

LEASE_SECONDS = 4  # short, so that tests of recovery are quick, yet safe on a loaded machine
_LASTING_KEYS = tuple(
    getattr(redis_keys, name)
    for name in [
        "EPOCH",
        "LEASES",
        "CLOCK",
        "INBOX",
        "HEARTBEATS",
        "SILENT",
        "LEADER",
        "TERMS",
        "FORECAST",
        "ARRIVALS",
        "USED",
        "WINDOW_ENDS",
        "BACKENDS",
        "LISTINGS",
        "BACKEND_NOTES",
        "DRAINED",
        "REGISTERED",
        "RESIDENTS",
        "ORDERS",
    ]
)


def leftovers(client):
    """Whatever Redis still counts or holds for requests."""
    names = (key.decode() for key in client.scan_iter(redis_keys.PREFIX + "*", 1000))
    passing = (name for name in names if not name.startswith(_LASTING_KEYS))
    return [name for name in passing if name.startswith(redis_keys.BLOB) or client.ttl(name) == -1]


class Reader:
    """Looks at the queue through a test's own Redis client."""

    def __init__(self, client):
        self.command = client.execute_command

    def call(self, name, *arguments):
        return eval_off_link(self, name, *arguments)


class Stack:
    """`backends` are objects with a `url`, or `cluster` entries. `settings` is the rest of the YAML."""

    def __init__(self, folder, backends, *, slots=None, fronts=1, daemons=1, redis=None, **settings):
        self.folder = folder
        self.redis = redis or RedisServer(folder)
        self.path = folder / "config.yml"
        self.settings = {
            "redis_url": self.redis.url,
            "data_dir": str(folder / "data"),
            "cluster": [
                b if isinstance(b, dict) else {"backend_url": b.url, "concurrent_gens": slots} for b in backends
            ],
            **settings,
            "timeouts": {"lease": LEASE_SECONDS, **settings.get("timeouts", {})},
        }
        self.save()
        self.fronts, self.daemons = [], []
        for _ in range(daemons):
            self.add_daemon()
        for _ in range(fronts):
            self.add_front()

    def save(self, **changes):
        self.settings |= changes
        draft = self.path.with_suffix(".new")
        draft.write_text(yaml.safe_dump(self.settings, sort_keys=False), "utf-8")
        draft.replace(self.path)

    def add_daemon(self, *flags):
        log = self.folder / f"daemon-{len(self.daemons)}.log"
        self.daemons.append(Process([*LLM_SERVER, "daemon", "--config", self.path, *flags], log))
        return self.daemons[-1]

    def add_front(self, **own_settings):
        """With `own_settings` it gets a file of its own, which `save` does not change."""
        path = self.path
        if own_settings:
            path = self.folder / f"front-{len(self.fronts)}.yml"
            path.write_text(yaml.safe_dump(self.settings | own_settings), "utf-8")
        address, log = f"127.0.0.1:{free_port()}", self.folder / f"front-{len(self.fronts)}.log"
        front = Process([*LLM_SERVER, "web", "--config", path, "--listen", address], log)
        front.url = f"http://{address}"
        self.fronts.append(front)
        return front

    @property
    def url(self):
        return self.fronts[0].url

    @property
    def logs(self):
        return "".join(process.log for process in (*self.fronts, *self.daemons))

    def wait_ready(self, backends=None):
        """Until every front answers, and `backends` (default: all) are up."""
        wanted = len(self.settings["cluster"]) if backends is None else backends
        try:
            wait_until(lambda: self.backends_up() >= wanted, "the backends to be up", 60)
            if wanted:
                self.wait_for_leader()
            for front in self.fronts:
                route = "/ready" if wanted else "/health"
                wait_until(lambda url=front.url + route: requests.get(url, timeout=5).ok, "the front to be ready", 60)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.logs}") from None
        return self

    @property
    def queue(self):
        return Reader(self.redis.client)

    def backends(self):
        states = cluster.snapshot(self.queue).backends
        return [{field.name: getattr(state, field.name) for field in dataclasses.fields(state)} for state in states]

    def backends_up(self):
        return sum(backend["up"] for backend in self.backends())

    def wait_for_leader(self):
        """Until the scheduler has dealt with all that has happened so far."""
        wait_until(lambda: cluster.places(self.queue, ["nobody"]) is not None, "a leader to answer")

    def leader(self):
        """The daemon that runs the scheduler, as Redis names it."""
        return (self.redis.client.get(redis_keys.LEADER) or b"").decode().partition(" ")[0]

    def waiting(self):
        """The jobs that the scheduler has seen, and has left waiting."""
        ids = [job.decode() for job in self.redis.client.zrange(redis_keys.QUEUE, 0, -1)]
        if len(ids) > cluster.MOST_PLACES or (places := cluster.places(self.queue, ids)) is None:
            return len(ids)
        return len(places)

    def wait_for_waiting(self, count):
        wait_until(lambda: self.waiting() == count, f"{count} requests to be waiting")

    def leftovers(self):
        return leftovers(self.redis.client)

    def wait_idle(self, timeout=20):
        try:
            wait_until(lambda: not self.leftovers(), "every count to be back at zero", timeout)
        except AssertionError:
            raise AssertionError(f"Redis still holds {self.leftovers()}") from None

    def forget_visits(self):
        """Has a new leader elected, to whom it is as if nobody had come for a while. So no spare slot is kept."""
        client = self.redis.client
        client.delete(redis_keys.LEADER)
        for daemon in client.zrange(redis_keys.HEARTBEATS, 0, -1):
            client.xadd(redis_keys.INBOX.encode() + daemon, {"cluster - 0": ""}, nomkstream=True)
        self.wait_for_leader()

    def openai(self, key="none", front=0):
        return openai.OpenAI(base_url=f"{self.fronts[front].url}/v1", api_key=key, max_retries=0, timeout=60)

    def post(self, path, body, *, key=None, front=0, headers=None, **options):
        headers = {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
        return requests.post(self.fronts[front].url + path, json=body, headers=headers, timeout=60, **options)

    def get(self, path, *, key=None, front=0, headers=None):
        headers = {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
        return requests.get(self.fronts[front].url + path, headers=headers, timeout=60)

    def chat(self, text="hi", *, key=None, front=0, headers=None, **fields):
        body = {"messages": [{"role": "user", "content": text}], **fields}
        return self.post(
            "/v1/chat/completions", body, key=key, front=front, headers=headers, stream=bool(fields.get("stream"))
        )

    def close(self):
        for process in (*self.fronts, *self.daemons, self.redis):
            process.kill()
