"""A backend goes to a daemon that can reach it."""

import ssl
import subprocess

import pytest
from pydantic import ValidationError

from llm_server.settings.model import Settings
from tests.support.certificates import certificate
from tests.support.clients import content_of
from tests.support.processes import LLM_SERVER, Process
from tests.support.scripted import counting
from tests.support.waiting import wait_until


def test_a_daemon_that_cannot_reach_a_backend_loses_it_to_one_that_can(rig, tmp_path):
    """Only the second daemon trusts the engine's certificate."""
    paths, tls = certificate(tmp_path, "engine"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*paths)
    stack = rig.stack(rig.backend(tls=tls), daemons=0, ready=False)
    stack.add_daemon("--name", "far")
    wait_until(lambda: any("TLS failed" in (backend["last_error"] or "") for backend in stack.backends()), timeout=60)

    command = [*LLM_SERVER, "daemon", "--config", stack.path, "--name", "near"]
    stack.daemons.append(Process(command, tmp_path / "near.log", {"REQUESTS_CA_BUNDLE": str(paths[0])}))
    for _ in range(2):
        wait_until(stack.backends_up, "the backend to be up", 40)
        assert content_of(stack.chat()) == counting(3)
        assert stack.daemons[1].terminate() == 0
        wait_until(lambda: stack.backends()[0]["holder"] == "far")
        stack.daemons[1].start()

    wait_until(stack.backends_up, "the backend to be up", 40)
    shown = subprocess.run([*LLM_SERVER, "status", "--config", stack.path], capture_output=True, text=True).stdout
    assert "HOLDER" in shown
    assert " near " in shown


def cluster_of(url, *machines):
    return Settings(cluster=[{"backend_url": url, "runs_on": machine} for machine in machines]).cluster


def test_the_same_loopback_url_on_two_machines_is_two_backends():
    first, second = cluster_of("127.0.0.1:8000", "a", "b")
    assert first.id != second.id
    assert second.label == "http://127.0.0.1:8000 on b"
    assert cluster_of("127.0.0.1:8000", "b")[0].id == second.id, "each machine may have a file of its own"


@pytest.mark.parametrize(("url", "machines"), [("gpu1:8000", "ab"), ("localhost:8000", "aA")])
def test_one_engine_cannot_be_listed_twice(url, machines):
    with pytest.raises(ValidationError, match="listed twice"):
        cluster_of(url, *machines)
