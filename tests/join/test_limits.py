"""What the proxy refuses of a worker, and a worker of the proxy."""

import contextlib
import json
import secrets
import struct
from types import SimpleNamespace

import gevent
import pytest
from pydantic import ValidationError
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from llm_server.backends.base import Description
from llm_server.backends.openai import load
from llm_server.backends.transport import BackendUnreachable
from llm_server.gateway.catalog import AWAY_SECONDS, MOST_AWAY, Catalog
from llm_server.join.backend import within_bounds
from llm_server.join.tunnel import SLICE_BYTES, WINDOW_BYTES, Frame, Tunnel
from llm_server.join.worker import _read_request
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.usage import Usage
from llm_server.queue.cluster import Snapshot
from llm_server.queue.messages import Payload
from llm_server.scheduler.backends import BackendState, Cache, CacheCounts
from llm_server.settings.model import Backend, JoinToken, Settings, key_digest
from llm_server.workers.call import within_reason
from tests.scheduler.by_hand import ByHand
from tests.support.joining import JOIN_TOKENS, TOKEN, state_of
from tests.support.waiting import free_port, wait_until

SMALL = "small-0123456789abcdef0123456789abcdef"
SETTINGS = {
    "join_tokens": [
        *JOIN_TOKENS,
        {"name": "small", "token_sha256": key_digest(SMALL), "models": "m", "max_workers": 1},
    ],
    "keys": [{"name": "ada", "key": "adas-key"}],
    "cluster": [{"backend_url": f"127.0.0.1:{free_port()}", "name": "lab/fixed"}],
    "ready": False,
}


@pytest.fixture(autouse=True, scope="module")
def _answering(site):
    site.wait_ready(backends=0)


def dial(site, token=TOKEN, **hello):
    said = {"protocol": 1, "name": secrets.token_hex(4), "instance": secrets.token_hex(16), **hello}
    headers = {"Authorization": f"Bearer {token}", "X-Worker": json.dumps(said)}
    return connect(site.url.replace("http", "ws") + "/join", additional_headers=headers, proxy=None)


def refusal(site, **options):
    with pytest.raises(InvalidStatus) as raised, dial(site, **options):
        pass
    return json.loads(raised.value.response.body)["error"]["code"]


def frame(kind, stream, data=b""):
    return struct.pack(">BQH", kind, stream, len(data)) + data


def wait_closed(connection):
    with pytest.raises(ConnectionClosed):
        while True:
            connection.recv(10)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"token": "wrong"}, "invalid_join_token"),
        ({"token": "adas-key"}, "invalid_join_token"),
        ({"name": "fixed"}, "name_taken"),
        ({"name": "../a\nb"}, "invalid_worker"),
        ({"protocol": 2}, "invalid_worker"),
        ({"concurrent_gens": 10**6}, "invalid_worker"),
        ({"backend_url": "http://127.0.0.1:1"}, "invalid_worker"),
        ({"start": "true"}, "invalid_worker"),
        ({"models": {"private": "m"}}, "model_not_allowed"),
    ],
)
def test_a_handshake_is_refused(site, options, code):
    assert refusal(site, **options) == code


def test_a_join_token_opens_nothing_else(site):
    assert site.get("/v1/models", key=TOKEN).status_code == 401
    assert site.get("/admin/api/overview", key=TOKEN).status_code == 401


def test_only_the_same_worker_can_replace_a_connection(site):
    with dial(site, name="desk", instance="a" * 32) as first:
        assert refusal(site, name="desk") == "name_in_use"
        with dial(site, name="desk", instance="a" * 32) as second:
            wait_closed(first)
            assert b"/v1/models" in second.recv(10)
            assert state_of(site, "lab/desk")["owner"]


def test_a_token_has_only_so_many_workers_and_joins(site):
    with dial(site, token=SMALL):
        codes = [refusal(site, token=SMALL) for _ in range(60)]
    assert codes[0] == "too_many_workers"
    assert "too_many_joins" in codes


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([b"\x63" * 11], "a frame of no known kind"),
        ([frame(Frame.DATA, 1, b"abc")[:-1]], "part of a frame"),
        ([frame(Frame.OPEN, 99, b"[]\n")], "it opened a stream"),
        ([b"\0" * 2**17], "a message of over 64 KB"),
    ],
)
def test_a_worker_that_breaks_the_protocol_is_dropped(site, messages, reason):
    with dial(site) as connection:
        with contextlib.suppress(ConnectionClosed):
            for message in messages:
                connection.send(message)
        wait_closed(connection)
    wait_until(lambda: reason in site.logs)


@pytest.mark.parametrize("head", [b"{}\n", b"[99, 1]\n", b"x" * 9000, b'[null, "a\\nb"]\n'])
def test_a_senseless_answer_leaves_it_down(site, head):
    name = secrets.token_hex(4)
    with dial(site, name=name) as connection:
        connection.recv(10)
        connection.send(frame(Frame.DATA, 1, head) + frame(Frame.END, 1))
        error = wait_until(lambda: state_of(site, f"lab/{name}")["last_error"])
    assert error in ("the reply has no head", "its worker cannot reach it: a\\nb")


def test_an_endless_list_of_models_is_cut_off(site, rig, join):
    engine = rig.backend()
    engine.listing[0]["padding"] = "x" * 5 * 2**20
    worker = join(site, engine, "wordy", wait=None)
    wait_until(lambda: "the reply is longer than 4 MB" in worker.log, timeout=60)


@pytest.mark.parametrize(
    ("url", "flags", "token", "status", "words"),
    [
        ("http://llm.invalid", (), TOKEN, 2, "--allow-http"),
        (None, (), "", 2, "Set LLM_SERVER_JOIN_TOKEN"),
        (None, ("--slots", "0"), TOKEN, 2, "--slots"),
        (None, (), "not-this-one", 1, "This is not a join token"),
        ("/elsewhere", (), TOKEN, 1, "Check the URL"),
    ],
)
def test_the_command_names_a_mistake(site, rig, join, url, flags, token, status, words):
    url = site.url + url if url == "/elsewhere" else url
    worker = join(site, rig.backend(), "desk", *flags, url=url, token=token, wait=None)
    assert worker.popen.wait(60) == status
    assert words in worker.log


class Ends:
    """Two ends of a tunnel, with the messages that have passed from the first to the second."""

    def __init__(self):
        self.opened, self.sent = [], []
        self.front, self.worker = Tunnel(print), Tunnel(print, self.opened.append)
        gevent.spawn(
            self.front.write_until_closed, lambda message: (self.sent.append(message), self.worker.receive(message))
        )
        gevent.spawn(self.worker.write_until_closed, self.front.receive)


def test_a_large_stream_neither_delays_a_small_one_nor_outruns_its_reader():
    ends = Ends()
    writing = gevent.spawn(ends.front.open().write, b"L" * 4 * WINDOW_BYTES)
    gevent.spawn(ends.front.open().write, b"small")
    gevent.idle()
    writing.join(0.05)
    passed = b"".join(ends.sent)
    assert passed.index(b"small") < 3 * SLICE_BYTES
    assert WINDOW_BYTES <= passed.count(b"L") < WINDOW_BYTES + 100
    size = 0
    while size < 4 * WINDOW_BYTES:
        size += len(ends.opened[0].read())
    assert size == 4 * WINDOW_BYTES


def test_bytes_beyond_the_window_break_the_tunnel():
    tunnel = Tunnel(print)
    number = tunnel.open().number
    with pytest.raises(Exception, match="more than it was allowed"):
        for _ in range(WINDOW_BYTES // SLICE_BYTES + 1):
            tunnel.receive(frame(Frame.DATA, number, bytes(SLICE_BYTES)))


@pytest.mark.parametrize(
    "head",
    [
        ["CONNECT", "/", "", 0, True],
        ["GET", "http://other.invalid/", "", 0, True],
        ["GET", "//other.invalid/", "", 0, True],
        ["GET", "/v1/../../other", "", 0, True],
        ["GET", "/%2e%2e/other", "", 0, True],
        ["GET", "/ HTTP/1.1\r\nHost: other.invalid", "", 0, True],
        ["POST", "/", "a\r\nHost: other.invalid", 0, True],
        ["POST", "/", "", 2**40, True],
    ],
)
def test_a_worker_asks_only_for_paths_under_its_engines_address(head):
    ends = Ends()
    ends.front.open().write_head(head, b"")
    gevent.idle()
    with pytest.raises(BackendUnreachable):
        _read_request(ends.opened[0])


def test_a_description_is_believed_only_within_bounds():
    config, names = Backend(backend_url="a"), ["other", "m\n", *(f"m{number}" for number in range(100))]
    claimed = Description(
        "vllm",
        dict.fromkeys(names, 10**11),
        10**9,
        max_loaded=1,
        cache=Cache(10**30, -1),
        cache_counts=CacheCounts(-1, 0),
    )
    found = within_bounds(claimed, config, lambda name: name.startswith("m"))
    assert found.contexts == {f"m{number}": 10**9 for number in range(64)}
    assert (found.slots, found.max_loaded, found.cache, found.cache_counts) == (2048, None, Cache(10**9), (0, 0))
    with pytest.raises(MalformedOutput, match="allows none of its models"):
        within_bounds(claimed, config, lambda _: False)


@pytest.mark.parametrize(
    ("claimed", "charged"),
    [
        (Usage(900, 45, 800), Usage(900, 45, 800)),
        (Usage(10**6, 45, 10**6), Usage(1000, 45, 1000, True)),
        (Usage(0, 0), Usage(1000, 40, 0, True)),
        (Usage(900, 51, reasoning=51), Usage(900, 40, 0, True, 40)),
    ],
)
def test_usage_must_fit_what_has_passed(claimed, charged):
    payload = Payload("chat", b"", max_tokens=50, prompt_tokens=1000)
    assert within_reason(claimed, payload, request_bytes=4000, reply_bytes=8000, events=40) == charged


def test_a_job_that_avoids_workers_waits_for_its_own_engine_however_long_that_is_down():
    site = ByHand()
    site.backend("worker", joined="lab")
    site.backend("own", up=False)
    site.submit("careful", needs={"may_use_joined": False})
    site.wait(60)
    assert not site.running()
    site.backend("own")
    assert [job.backend for job in site.running()] == ["own"]
    site.submit("anyone")
    assert site.running("worker")


def test_a_worker_states_a_models_context_only_if_no_configured_backend_does():
    worker = BackendState("worker", joined="lab", contexts={"shared": 10**9, "its-own": 8192})
    catalog = Catalog(Snapshot([worker, BackendState("fixed", contexts={"shared": 4096})]))
    assert [catalog.context_length(model) for model in ("shared", "its-own")] == [4096, 8192]


def test_which_workers_that_have_left_are_forgotten():
    def away(name, seconds, model, token="lab", **more):
        return BackendState(name, joined=token, down_since=-seconds, contexts={model: 0}, **more)

    backends = [
        away("just left", 1, "served"),
        away("replaced", 60, "served"),
        away("here", 60, "served", owner="front"),
        away("last", 60, "a"),
        away("last but one", 61, "a"),
        away("long gone", AWAY_SECONDS + 1, "b"),
        away("revoked", 1, "c", "old"),
        *(away(f"flood {number}", number, str(number), "wide") for number in range(MOST_AWAY + 1)),
    ]
    tokens = [JoinToken(name=name, token=name, models="*") for name in ("lab", "wide")]
    forgotten = Catalog(Snapshot(backends), (), tokens).forgettable(0, outage=30)
    assert set(forgotten) == {"replaced", "last but one", "long gone", "revoked", f"flood {MOST_AWAY}"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"join_tokens": [{"name": "a", "token": "t"}]}, "models"),
        ({"join_tokens": [{"name": "a/b", "token": "t", "models": "m"}]}, "letters, digits"),
        ({"join_tokens": [{"name": "a", "models": "m"}]}, "exactly one"),
        ({"join_tokens": [{"name": "a", "token": "${T}", "models": "m"}]}, "placeholder"),
        ({"join_tokens": [{"name": "a", "token": "t", "models": "m"}], "admin_key": "t"}, "also a key"),
        ({"join_tokens": JOIN_TOKENS * 2}, "two join tokens"),
    ],
)
def test_mistakes_in_join_tokens(settings, words):
    with pytest.raises(ValidationError, match=words):
        Settings(**settings)


def test_metrics_that_would_take_long_to_parse_are_refused():
    transport = SimpleNamespace(read=lambda _: b"vllm:num_requests_running 1\n" * 10_000)
    with pytest.raises(MalformedOutput, match="over 128 KB"):
        load.vllm(transport)
