"""`serve` and the other ways to start, as an admin uses them."""

import os
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.clients import events, text_of
from tests.support.processes import LLM_SERVER, Process, is_alive
from tests.support.scripted import counting
from tests.support.serve import Serve
from tests.support.terminal import paste
from tests.support.waiting import free_port, wait_until

ROOT = Path(__file__).parents[2]


@pytest.fixture
def backend(rig):
    return rig.backend()


@pytest.fixture
def serve(tmp_path, backend):
    process = Serve(tmp_path, backend)
    yield process
    process.terminate()
    assert "Traceback" not in process.log


def test_the_printed_curl_line_works_and_ctrl_c_drains_and_leaves_nothing(serve, backend):
    assert re.search(rf"running at {serve.url}.*\nModels: m\n", serve.log)
    assert counting(40) in paste(re.search(r"curl http.*", serve.log)[0])

    children, sockets = serve.descendants(), (serve.data_dir / "sockets").resolve()
    assert stat.S_IMODE(sockets.stat().st_mode) == 0o700
    listening = {c.laddr.port for child in children for c in child.net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening == {int(serve.url.rpartition(":")[2])}

    backend.script = lambda call: call.count(pace=0.05)
    response = serve.chat(stream=True, max_tokens=20, user="a zebra")
    serve.signal_group(signal.SIGINT)
    assert text_of(events(response)) == counting(20)
    assert serve.popen.wait(30) == 0
    assert not any(map(is_alive, children))
    assert not sockets.exists()
    status = subprocess.run([*LLM_SERVER, "status", *serve.command[4:6]], capture_output=True, text=True)
    assert status.stderr.startswith("Error: No `llm-server serve` is running")
    assert not [path for path in serve.data_dir.rglob("*") if path.is_file() and b"zebra" in path.read_bytes()]


def test_every_child_is_restarted(serve):
    for child in psutil.Process(serve.popen.pid).children():
        if child.name() != "sh":
            child.kill()
    wait_until(lambda: serve.log.count("restarting it") == 4)
    wait_until(lambda: serve.chat().ok, "the proxy to serve again", 60)


@pytest.mark.parametrize("is_slow_to_exit", [False, True])
def test_when_serve_is_killed_its_children_exit_and_the_next_start_is_clean(serve, is_slow_to_exit):
    children = serve.descendants()
    if is_slow_to_exit:
        serve.child("web").suspend()  # it keeps the port until it is killed
    serve.popen.kill()
    serve.popen.wait()
    serve.start()
    assert not any(map(is_alive, children))
    assert serve.chat().ok


def test_a_second_serve_says_what_is_in_its_way(serve):
    same_port = subprocess.run(
        [*serve.command[:4], "--backend", "a", "--listen", serve.url],
        capture_output=True,
        env=os.environ | {"XDG_DATA_HOME": str(serve.log_path.parent)},
    )
    assert (same_port.returncode, b"Choose another with --listen" in same_port.stderr) == (1, True)
    same_data = subprocess.run([*serve.command[:-1], str(free_port())], capture_output=True)
    assert (same_data.returncode, b"its own data_dir" in same_data.stderr) == (1, True)


def test_the_thin_entry_points_and_plain_gunicorn(rig, backend, tmp_path):
    stack = rig.stack(backend, fronts=0, daemons=0, ready=False)
    env, ports = {"LLM_SERVER_CONFIG": str(stack.path)}, [free_port(), free_port()]
    gunicorn = [sys.executable, "-m", "gunicorn", "server:app", "--bind", f"127.0.0.1:{ports[1]}"]
    stack.daemons.append(Process([sys.executable, "daemon.py"], tmp_path / "daemon", env, ROOT))
    for port, command in zip(ports, ([sys.executable, "server.py", "--listen", ports[0]], gunicorn), strict=True):
        stack.fronts.append(Process(command, tmp_path / str(port), env, ROOT))
        stack.fronts[-1].url = f"http://127.0.0.1:{port}"
    stack.wait_ready()
    assert [text_of(events(stack.chat(stream=True, front=front))) for front in (0, 1)] == [counting(3)] * 2

    (empty := tmp_path / "empty.py").touch()
    for flags, advice in ((["-k", "sync"], b"needs the gevent worker"), (["-c", empty], b"needs its own worker")):
        command = [*gunicorn[:-1], f"127.0.0.1:{free_port()}", *flags]
        other = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, timeout=60)
        assert other.returncode != 0
        assert advice in other.stderr
