import ipaddress
import os
import subprocess
import tempfile
from contextlib import suppress

import psutil
import pytest
import requests

from tests.engine.helpers import endless_stream, last_event, queue_length
from tests.support.installs import REPOSITORY, extras_python
from tests.support.processes import is_alive
from tests.support.real_engines import bundled_engine
from tests.support.waiting import free_port, wait_until

pytestmark = [pytest.mark.large, pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def private_ray():
    """Settings that keep Ray's files in a folder of its own, with a path short enough for a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield {"RAY_TMPDIR": folder}


def on_ray(model, environment, *address):
    arguments = ("--model", model, "--slots", 1, "--token-budget", 1_000_000, "--ray", *address)
    return bundled_engine(*arguments, python=extras_python(), environment=environment)


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def actor_under(process):
    [actor] = [child for child in descendants(process) if "EngineActor" in " ".join(child.cmdline())]
    return actor


def complete(server):
    body = {"prompt": "Hi", "seed": 3, "max_tokens": 30}
    reply = requests.post(f"{server.url}/v1/completions", json=body, timeout=60).json()
    return reply["choices"], reply["usage"]


def test_a_local_ray_serves_the_same_replies_on_loopback_and_leaves_with_the_engine(
    random_model, endless_server, private_ray
):
    with on_ray(random_model, private_ray) as server:
        with endless_stream(server) as stream:
            next(stream.iter_lines())
        wait_until(lambda: queue_length(server) == 0)
        assert complete(server) == complete(endless_server)

        family = descendants(server.process)
        assert actor_under(server.process) in family
        for process in [psutil.Process(server.process.pid), *family]:
            for connection in process.net_connections():
                if connection.status == psutil.CONN_LISTEN:
                    address = ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
                    assert address.is_loopback, (process.cmdline()[:3], connection.laddr)

        server.process.terminate()
        assert server.process.wait(30) == 0
        wait_until(lambda: not any(map(is_alive, family)))


def test_a_dead_actor_fails_running_and_waiting_requests(random_model, private_ray):
    with on_ray(random_model, private_ray) as server, endless_stream(server) as running:
        lines = running.iter_lines()
        next(lines)
        with endless_stream(server) as waiting:
            wait_until(lambda: queue_length(server) == 2)
            actor_under(server.process).kill()
            assert "core was lost" in last_event(lines)["error"]["message"]
            assert "core was lost" in last_event(waiting.iter_lines())["error"]["message"]
        assert server.process.wait(30) == 1


def test_the_engine_joins_a_cluster_and_notices_the_death_of_an_idle_actor(random_model, endless_server, private_ray):
    port = free_port()
    environment = private_ray | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [extras_python().with_name("ray"), "start", "--head", "--block", f"--port={port}"]
    command += ["--node-ip-address=127.0.0.1", "--include-dashboard=false", "--object-store-memory=100000000"]
    command += ["--min-worker-port=0", "--max-worker-port=0"]  # its default range may hold the port above
    with subprocess.Popen(command, env=os.environ | environment | {"PYTHONPATH": str(REPOSITORY)}) as head:
        try:
            wait_until(lambda: any(child.name() == "raylet" for child in descendants(head)), timeout=120)
            with on_ray(random_model, environment, f"127.0.0.1:{port}") as server:
                assert complete(server) == complete(endless_server)
                actor_under(head).kill()
                assert server.process.wait(30) == 1
                assert "core was lost" in server.log()
        finally:
            for process in [psutil.Process(head.pid), *descendants(head)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def stages_under(process):
    return [child for child in descendants(process) if "StageActor" in " ".join(child.cmdline())]


def own_megabytes(process):
    return process.memory_full_info().uss / 2**20


def greedy_texts(server, background):
    """Of requests that join a running stream at different moments, while another is aborted."""

    def ask(prompt, length):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": length}
        return requests.post(f"{server.url}/v1/completions", json=body, timeout=300).json()["choices"][0]["text"]

    with endless_stream(server, max_tokens=500) as aborted:
        lines = aborted.iter_lines()
        next(lines)
        asked = [background(ask, "The capital of France is", 12), background(ask, "def fibonacci(n):", 16)]
        next(lines)
    asked.append(background(ask, "Once upon a time " * 40, 8))
    return [finished.result() for finished in asked]


def test_a_model_split_over_three_actors_answers_the_same_and_each_holds_its_share(private_ray, background):
    with bundled_engine() as unsplit:
        expected, whole = greedy_texts(unsplit, background), own_megabytes(psutil.Process(unsplit.process.pid))
    split = ("--ray-workers", 3, "--runner", "numpy")  # `auto` would import torch to look for a GPU
    with bundled_engine(*split, python=extras_python(), environment=private_ray) as server:
        assert greedy_texts(server, background) == expected
        stages = stages_under(server.process)
        assert len(stages) == 2
        sizes = [own_megabytes(actor) for actor in (actor_under(server.process), *stages)]
        print(f"Unsplit: {whole:.0f} MB. Actors: {[round(size) for size in sizes]} MB.")
        # Both ends hold the tied embeddings, and every actor has an interpreter and Ray.
        assert max(sizes) < 0.6 * whole


def test_a_dead_stage_fails_its_requests(random_model, private_ray):
    with on_ray(random_model, private_ray, "local", "--ray-workers", 2) as server, endless_stream(server) as running:
        lines = running.iter_lines()
        next(lines)
        stages_under(server.process)[0].kill()
        assert "error" in last_event(lines)
        assert server.process.wait(30) == 1
        assert "core was lost" in server.log()
