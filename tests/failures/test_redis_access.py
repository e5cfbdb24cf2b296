"""Passwords, ACL users and TLS, directly and through Sentinel."""

import re
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.failures.audience import Audience
from tests.failures.listeners import listen
from tests.failures.sentinels import NAME, start_sentinel
from tests.failures.stories import Gate, Story
from tests.support.certificates import certificate
from tests.support.processes import RedisServer
from tests.support.waiting import free_port, wait_until

PASSWORD = "p@ss/w:rd?#1"
QUOTED = quote(PASSWORD, safe="")
ADMIN = {"Authorization": "Bearer the-admin-key-of-this-test"}


def documented_rules(user):
    """The words after the password in the manual's ACL for this user."""
    manual = (Path(__file__).parents[2] / "docs/reference/redis.md").read_text("utf-8")
    return re.search(rf"^ACL SETUSER {user} on >\S+ (.*)$", manual, re.MULTILINE)[1].split()


@pytest.fixture
def secured(tmp_path, program):
    """A Redis with a TLS port that wants a client certificate, and the manual's user. Tests use its plain port."""
    crt, key = certificate(tmp_path, "redis")
    tls = {"tls-cert-file": crt, "tls-key-file": key, "tls-ca-cert-file": crt}
    port = free_port()
    options = ["--tls-port", port, *(word for name, value in tls.items() for word in (f"--{name}", value))]
    redis = RedisServer(tmp_path, *options, program=program)
    redis.client.execute_command("ACL", "SETUSER", "llm", "on", f">{PASSWORD}", *documented_rules("llm"))
    redis.tls, redis.tls_port, redis.query = tls, port, f"ssl_ca_certs={crt}&ssl_certfile={crt}&ssl_keyfile={key}"
    yield redis
    redis.kill()


def test_the_documented_acl_user_over_tls_is_denied_nothing(rig, engine, background, secured):
    only, url = engine(), f"rediss://llm:{QUOTED}@127.0.0.1:{secured.tls_port}?{secured.query}"
    stack = rig.stack(only, slots=4, redis=secured, redis_url=url, admin_key=ADMIN["Authorization"].split()[1])
    gate, audience = Gate([only]), Audience(background, stack.url).wait_for_words(clients=4)
    stack.wait_for_waiting(2)
    for path in ("/v1/queue", "/ready", "/api/stats", "/metrics", "/admin/api/overview"):
        assert stack.get(path, headers=ADMIN).ok, path
    secured.client.client_kill_filter(user="llm")
    gate.open()
    audience.assert_whole()
    assert listen(stack.url, story := Story(), padding="x" * 300_000).flaws(story) == {}
    assert [process.terminate() for process in (*stack.fronts, *stack.daemons)] == [0, 0]
    denied = {entry["object"] for entry in secured.client.acl_log(100)}
    assert denied <= {"client|setinfo", "config|get"}  # neither is needed
    assert PASSWORD not in stack.logs and QUOTED not in stack.logs


def test_sentinel_with_tls_and_a_login_of_its_own(rig, engine, secured, tmp_path, program):
    port = free_port()
    lines = [
        *(f"{name} {value}" for name, value in secured.tls.items()),
        *("port 0", f"tls-port {port}", "tls-replication yes", "user default off"),
        f"user asker on >other {' '.join(documented_rules('asker'))}",
        f"sentinel monitor {NAME} 127.0.0.1 {secured.tls_port} 1",
    ]
    login = "sentinel_username=asker&sentinel_password=other"
    url = f"rediss+sentinel://llm:{QUOTED}@127.0.0.1:{port}/{NAME}?{login}&{secured.query}"
    sentinel = start_sentinel(tmp_path, port, lines, program)
    try:
        stack = rig.stack(engine(), redis=secured, redis_url=url)
        assert listen(stack.url, story := Story()).flaws(story) == {}
    finally:
        sentinel.kill()


def test_a_wrong_password_is_named_in_the_log_and_the_right_one_needs_no_restart(rig, engine, tmp_path):
    redis = RedisServer(tmp_path)
    redis.client.config_set("requirepass", "another")  # the test's open connection stays logged in
    stack = rig.stack(engine(), redis=redis, redis_url=f"redis://:{QUOTED}@127.0.0.1:{redis.port}", ready=False)
    wait_until(lambda: stack.get("/ready").status_code == 503, "the front to start", 60)
    wait_until(lambda: "invalid username-password pair" in stack.daemons[0].log, "the daemon to say why")
    redis.client.config_set("requirepass", PASSWORD)
    assert listen(stack.wait_ready().url, story := Story()).flaws(story) == {}
    assert PASSWORD not in stack.logs and QUOTED not in stack.logs


def test_a_certificate_from_an_unknown_authority_is_refused(rig, engine, secured, tmp_path):
    stranger, _ = certificate(tmp_path, "stranger")
    url = f"rediss://llm:{QUOTED}@127.0.0.1:{secured.tls_port}?ssl_ca_certs={stranger}"
    stack = rig.stack(engine(), redis=secured, redis_url=url, fronts=0, ready=False)
    wait_until(lambda: "certificate verify failed" in stack.logs, "the daemon to say why", 60)
