"""The Docker and systemd files. Neither a container nor systemd runs here: the files are read by their own tools,
and the commands in them are run on this machine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import requests
import yaml

from llm_server.cli.private_redis import find_server
from llm_server.settings.loading import Source
from llm_server.settings.model import Settings
from tests.support.clients import events, text_of
from tests.support.installs import REPOSITORY, conda_env
from tests.support.processes import Process
from tests.support.scripted import counting
from tests.support.waiting import free_port, wait_until

DEPLOY = REPOSITORY / "deploy"
UNITS = ["llm-server.service", "llm-server-web.service", "llm-server-daemon.service"]
SERVICE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["llm-server"]
DRAIN_SECONDS = Settings().timeouts.drain


def stages():
    """The Dockerfile: a list of (instruction, argument) for each stage."""
    found = []
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        if line.strip() and not line.startswith("#"):
            instruction, argument = line.split(maxsplit=1)
            if instruction == "FROM":
                found.append([])
            found[-1].append((instruction, argument))
    return found


def image():
    last = dict(stages()[-1])
    return last | {"ENV": dict(word.split("=", 1) for word in shlex.split(last["ENV"]))}


def unit_values(name, setting):
    return re.findall(rf"^{setting}=(.*)$", (DEPLOY / "systemd" / name).read_text(), re.MULTILINE)


def test_the_build_context_has_what_the_dockerfile_copies_and_nothing_else():
    rules = [line for line in (REPOSITORY / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    copied = {source for word, argument in stages()[0] if word == "COPY" for source in argument.split()[:-1]}
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied
    assert [source for source in copied if not (REPOSITORY / source).exists()] == []


def test_the_compose_file_fits_the_image():
    mounts = {target: source for source, target, *_ in (volume.split(":") for volume in SERVICE["volumes"])}
    config = Path(image()["ENV"]["LLM_SERVER_CONFIG"])
    assert set(mounts) == {str(config.parent), image()["VOLUME"]}
    assert Source(DEPLOY / mounts[str(config.parent)] / config.name).load().auth_required
    assert SERVICE["ports"] == [f"127.0.0.1:8400:{image()['EXPOSE']}"]
    assert json.loads(image()["CMD"])[-1] == f"0.0.0.0:{image()['EXPOSE']}"
    assert int(image()["USER"]) != 0
    assert int(SERVICE["stop_grace_period"].removesuffix("s")) > 2 * DRAIN_SECONDS


@pytest.mark.parametrize("name", UNITS)
def test_a_unit_leaves_time_to_drain(name):
    assert unit_values(name, "KillMode") == ["mixed"]
    drains_in_turn = 2 if unit_values(name, "ExecStart")[0].endswith(" serve") else 1
    assert int(unit_values(name, "TimeoutStopSec")[0]) > drains_in_turn * DRAIN_SECONDS + 6


@pytest.mark.large
@pytest.mark.parametrize("name", UNITS)
def test_systemd_accepts_a_unit_without_a_warning(name, tmp_path):
    assert shutil.which("systemd-analyze"), "This test needs systemd, which `./run test --all` installs."
    (tmp_path / name).write_text((DEPLOY / "systemd" / name).read_text().replace("/opt/llm-server", sys.prefix))
    result = subprocess.run(["systemd-analyze", "verify", tmp_path / name], capture_output=True, text=True)
    assert (result.returncode, [line for line in result.stderr.splitlines() if name in line]) == (0, [])


@pytest.mark.large
def test_compose_accepts_the_file():
    """`config` only reads the file. It needs no Docker daemon."""
    program = next(path for path in conda_env("compose", "docker-compose").rglob("docker-compose") if path.is_file())
    command = [program, "-f", DEPLOY / "compose.yaml", "config", "--format", "json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    build = json.loads(result.stdout)["services"]["llm-server"]["build"]
    assert Path(build["context"], build["dockerfile"]) == DEPLOY / "Dockerfile"


@pytest.mark.large
@pytest.mark.timeout(600)
def test_the_image_s_python_steps_give_a_server_that_passes_its_health_check(rig, tmp_path):
    source, port = tmp_path / "src", free_port()
    source.mkdir()

    def moved(text):
        text = re.sub(r"/(opt|etc|var)/", rf"{tmp_path}/\1/", text)
        return text.replace("0.0.0.0", "127.0.0.1").replace("8400", str(port))

    programs = (Path(sys.executable).parent, Path(find_server()).parent)  # the image has its own Python and Redis
    path = os.pathsep.join((*map(str, programs), os.environ["PATH"]))
    for instruction, argument in stages()[0]:
        if instruction == "COPY":
            *names, target = argument.split()
            (source / (target if target.endswith("/") else Path(target).parent)).mkdir(exist_ok=True)
            subprocess.run(["cp", "-R", *names, source / target], cwd=REPOSITORY, check=True)
        elif instruction == "RUN":
            subprocess.run(moved(argument), shell=True, cwd=source, env=os.environ | {"PATH": path}, check=True)
    shutil.rmtree(source)
    subprocess.run([moved("/opt/llm-server/bin/python"), "-c", "import authlib, joserfc"], check=True)  # for sign-on

    environment = {name: moved(value).replace("$PATH", path) for name, value in image()["ENV"].items()}
    config = Path(environment["LLM_SERVER_CONFIG"])
    config.parent.mkdir(parents=True)
    config.write_text(yaml.safe_dump({"cluster": [{"backend_url": rig.backend().url}]}))
    health_check = json.loads(moved(image()["HEALTHCHECK"].partition("CMD")[2]))

    def is_healthy():
        return subprocess.run(health_check, env=environment, capture_output=True).returncode == 0

    assert not is_healthy()
    command = [json.loads(image()["ENTRYPOINT"])[-1], *json.loads(moved(image()["CMD"]))]
    server = Process(command, tmp_path / "log", environment, cwd=tmp_path)
    try:
        wait_until(is_healthy, "the health check to pass", 60)
        for route in ("/", "/admin", "/static/api.js"):
            assert requests.get(f"http://127.0.0.1:{port}{route}", timeout=10).ok
        wait_until(Path(moved(image()["VOLUME"]), "admin_key").exists, "the admin key to be in the volume")
    finally:
        server.terminate(60)


@pytest.mark.slow
def test_the_unit_s_commands_serve_and_stop_without_cutting_a_stream(rig, tmp_path):
    backend, may_finish, url = rig.backend(), threading.Event(), f"http://127.0.0.1:{free_port()}"
    backend.script = lambda call: call.count(before_token=lambda number: number == 1 and call.wait(may_finish))
    config = {"listen": url.removeprefix("http://"), "data_dir": "data", "cluster": [{"backend_url": backend.url}]}
    (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    environment = dict(value.split("=", 1) for value in unit_values(UNITS[0], "Environment"))
    environment = {name: re.sub("^/(etc|run)/llm-server", str(tmp_path), path) for name, path in environment.items()}
    start, reload = (
        shlex.split(unit_values(UNITS[0], setting)[0].replace("/opt/llm-server", shlex.quote(sys.prefix)))
        for setting in ("ExecStart", "ExecReload")
    )
    server = Process(start, tmp_path / "log", environment)
    try:
        wait_until(lambda: "is running at" in server.log, "the greeting", 60)
        wait_until(lambda: requests.get(f"{url}/ready", timeout=5).ok, "the server to be ready")
        subprocess.run(reload, env=os.environ | environment, check=True)
        body = {"messages": [{"role": "user", "content": "hi"}], "stream": True, "max_tokens": 5}
        stream = requests.post(f"{url}/v1/chat/completions", json=body, stream=True, timeout=30)
        status = subprocess.run([start[0], "status", "--json"], env=os.environ | environment, capture_output=True)
        assert [entry["busy"] for entry in json.loads(status.stdout)["backends"]] == [1]  # from the private Redis

        server.popen.terminate()
        wait_until(lambda: "Stopping" in server.log, "the drain to begin")
        may_finish.set()
        assert text_of(events(stream)) == counting(5)
        assert server.popen.wait(30) == 0
    finally:
        server.kill()
