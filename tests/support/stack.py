"""A whole proxy for a test: real Redis, real gunicorn fronts and real daemons."""

import json

import openai
import requests
import yaml

from llm_server.queue import redis_keys
from tests.support.processes import LLM_SERVER, Process, RedisServer
from tests.support.waiting import free_port, wait_until

LEASE_SECONDS = 4  # short, so that tests of recovery are quick, yet safe on a loaded machine
_LASTING_KEYS = (
    redis_keys.STATE,
    redis_keys.LEASES,
    redis_keys.INBOX,
    redis_keys.BACKENDS,
    redis_keys.BACKEND_NOTES,
    redis_keys.LISTINGS,
    redis_keys.OFFERS,
    redis_keys.ROUTES,
    redis_keys.OPEN,
    redis_keys.REGISTERED,
    redis_keys.CLOCK,
    redis_keys.DRAINED,
    redis_keys.RATE_ENDS,
    redis_keys.QUOTA_ENDS,
)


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

    def add_daemon(self):
        log = self.folder / f"daemon-{len(self.daemons)}.log"
        self.daemons.append(Process([*LLM_SERVER, "daemon", "--config", self.path], log))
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
            for front in self.fronts:
                route = "/ready" if wanted else "/health"
                wait_until(lambda url=front.url + route: requests.get(url, timeout=5).ok, "the front to be ready", 60)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.logs}") from None
        return self

    def backends(self):
        records, listings = map(self.redis.client.hgetall, (redis_keys.BACKENDS, redis_keys.LISTINGS))
        unlisted = '{"contexts": {}, "unloaded": {}, "withheld": {}}'
        return [json.loads(record) | json.loads(listings.get(name, unlisted)) for name, record in records.items()]

    def backends_up(self):
        return sum(bool(backend.get("up") and backend.get("owner")) for backend in self.backends())

    def waiting(self):
        return json.loads(self.redis.client.get(redis_keys.STATE))["waiting"]

    def wait_for_waiting(self, count):
        wait_until(lambda: self.waiting() == count, f"{count} requests to be waiting")

    def leftovers(self):
        """Whatever Redis still counts or holds for requests."""
        client, found = self.redis.client, []
        for name in (key.decode() for key in client.scan_iter(redis_keys.PREFIX + "*", 1000)):
            if name.startswith(redis_keys.CLIENT):
                record = json.loads(client.get(name) or "{}")
                if record.get("running") or record.get("waiting") or record.get("bytes") or self._stays(name):
                    found.append((name, record))
            elif not name.startswith(_LASTING_KEYS) and (name.startswith(redis_keys.BLOB) or self._stays(name)):
                found.append(name)
        state = json.loads(client.get(redis_keys.STATE) or "{}")
        found += [state] if state.get("waiting") or state.get("bytes") else []
        return found + [backend for backend in self.backends() if backend["busy"]]

    def _stays(self, name):
        """Whether it neither expires nor is listed for a sweep."""
        swept = {redis_keys.CLIENT: redis_keys.RATE_ENDS, redis_keys.QUOTA: redis_keys.QUOTA_ENDS}
        swept[redis_keys.RESERVATIONS] = redis_keys.QUOTA_ENDS
        ends = (self.redis.client.zscore(listed, name.removeprefix(prefix)) for prefix, listed in swept.items())
        return self.redis.client.ttl(name) == -1 and not any(ends)

    def wait_idle(self, timeout=20):
        try:
            wait_until(lambda: not self.leftovers(), "every count to be back at zero", timeout)
        except AssertionError:
            raise AssertionError(f"Redis still holds {self.leftovers()}") from None

    def forget_visits(self):
        """As if nobody had come for a while, so that no spare slot is kept."""
        for name in self.redis.client.scan_iter(redis_keys.VISIT + "*", 1000):
            self.redis.client.delete(name)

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
