"""The Docker and systemd files. Neither a container nor systemd runs here: the files are read by their own tools,
and the commands in them are run on this machine."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import requests
import yaml

from llm_server.cli.private_redis import find_server
from llm_server.settings.model import Settings
from tests.support.clients import events, text_of
from tests.support.installs import REPOSITORY, conda_env
from tests.support.processes import LLM_SERVER, Process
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


def unit_command(name, setting):
    return shlex.split(unit_values(name, setting)[0].replace("/opt/llm-server", shlex.quote(sys.prefix)))


def stop_as_systemd_does(name, server):
    if unit_values(name, "KillMode") == ["mixed"]:
        server.popen.terminate()
    else:
        for process in (main := psutil.Process(server.popen.pid), *main.children(recursive=True)):
            process.terminate()


def is_listening(url):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"{url}/health", timeout=5).ok
    return False


def is_in_context(path):
    """As Docker reads .dockerignore: the last rule that matches a file, or a folder above it, decides."""
    is_in = True
    for rule in (REPOSITORY / ".dockerignore").read_text().splitlines():
        pattern = re.escape(rule.removeprefix("!")).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
        if re.fullmatch(f"{pattern}(/.+)?", str(path)):
            is_in = rule.startswith("!")
    return is_in


def copy_as_docker_does(argument, source):
    *names, target = argument.split()
    for name in map(REPOSITORY.joinpath, names):
        files = [path for path in (name, *name.rglob("*")) if path.is_file()]
        files = [path for path in files if is_in_context(path.relative_to(REPOSITORY))]
        assert files, f"COPY finds no {name} in the build context"
        for path in files:
            copy = source / target / path.relative_to(name if name.is_dir() else name.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)


@pytest.mark.parametrize("path", ["config/config.yml", "deploy/config/config.yml", "data/admin_key", ".env"])
def test_no_secret_reaches_the_build_context(path):
    assert not is_in_context(path)


@pytest.mark.slow
@pytest.mark.large
def test_what_the_dockerfile_copies_builds_a_package_whose_manual_has_every_file_that_it_links(tmp_path):
    for instruction, argument in stages()[0]:
        if instruction == "COPY":
            copy_as_docker_does(argument, tmp_path / "src")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, tmp_path / "src"], check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "wheel", "zip")
    pages = list((tmp_path / "wheel/llm_server/shipped_files/docs").rglob("*.md"))
    links = [page.parent / link for page in pages for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("config", ["the image's", "compose's"])
def test_the_container_s_command_starts_closed_and_keeps_a_new_key_in_its_volume(rig, tmp_path, config):
    port, volume = free_port(), tmp_path / "volume"
    mounts = {target: source for source, target, *_ in (entry.split(":") for entry in SERVICE["volumes"])}

    def moved(text):
        return re.sub(r"/(etc|var)/", rf"{tmp_path}/root/\1/", text).replace(image()["EXPOSE"], str(port))

    environment = {"XDG_DATA_HOME": str(tmp_path / "root/home")}
    environment |= {name: moved(value) for name, value in image()["ENV"].items() if name != "PATH"}
    config_path = Path(image()["ENV"]["LLM_SERVER_CONFIG"])
    if config == "compose's":
        text = (DEPLOY / mounts[str(config_path.parent)] / config_path.name).read_text()
    else:
        text = re.search(f"echo '(.+)' > {config_path}", image()["RUN"])[1]
    settings = yaml.safe_load(moved(text)) | {"cluster": [{"backend_url": rig.backend().url}]}
    published = moved(SERVICE["ports"][0].rpartition(":")[2])

    @contextlib.contextmanager
    def container():
        """Nothing but the volume outlasts it."""
        data = Path(moved(next(target for target, source in mounts.items() if source == "data")))
        for folder in (volume, data.parent, Path(moved(str(config_path.parent)))):
            folder.mkdir(parents=True, exist_ok=True)
        data.symlink_to(volume)
        Path(environment["LLM_SERVER_CONFIG"]).write_text(yaml.safe_dump(settings))
        server = Process([*LLM_SERVER, *json.loads(moved(image()["CMD"]))], tmp_path / "root/log", environment)
        try:
            wait_until(lambda: "is running at" in server.log, "the greeting", 60)
            yield
        finally:
            server.terminate(int(SERVICE["stop_grace_period"].removesuffix("s")) - 2 * DRAIN_SECONDS)
            shutil.rmtree(tmp_path / "root")

    def status(key):
        """From an address that a server on 127.0.0.1 alone would not answer, as Docker's bridge is."""
        url = f"http://{'127.0.0.2' if sys.platform == 'linux' else '127.0.0.1'}:{published}/v1/models"
        return requests.get(url, headers={"Authorization": f"Bearer {key}"}, timeout=10).status_code

    with container():
        assert status("none") == 401
        key = subprocess.check_output([*LLM_SERVER, "keys", "add", "ann"], env=os.environ | environment, text=True)
    with container():
        assert status(key.strip()) == 200


@pytest.mark.parametrize("name", UNITS)
def test_a_unit_may_write_the_folders_that_the_manual_gives_it(name):
    manual = (REPOSITORY / "docs/deployment.md").read_text()
    needed = {*re.findall(r"data_dir: (/[\w/-]+)", manual)}
    needed |= set() if "daemon" in name else {*re.findall(r"folder: (/[\w/-]+)", manual)}
    writable = {f"/var/lib/{folder}" for folder in unit_values(name, "StateDirectory")}
    writable |= {path.removeprefix("-") for path in unit_values(name, "ReadWritePaths")}
    assert needed == writable


@pytest.mark.slow
@pytest.mark.parametrize("name", UNITS)
def test_a_unit_has_time_to_end_a_stream_that_outlasts_its_drain(rig, tmp_path, name):
    command, backend, address = unit_command(name, "ExecStart"), rig.backend(), f"127.0.0.1:{free_port()}"
    backend.script = lambda call: call.count(before_token=lambda number: number == 1 and call.wait())
    others = {"fronts": int(command[-1] == "daemon"), "daemons": int(command[-1] == "web")}
    stack = rig.stack(backend, **others, ready=False, listen=address, failover=False, timeouts={"drain": 1})
    url = stack.url if stack.fronts else f"http://{address}"
    server = Process(command, tmp_path / "log", {"LLM_SERVER_CONFIG": str(stack.path)})
    try:
        wait_until(lambda: requests.get(f"{url}/ready", timeout=5).ok, "the server to be ready", 60)
        body = {"messages": [{"role": "user", "content": "hi"}], "stream": True}
        stream = requests.post(f"{url}/v1/chat/completions", json=body, stream=True, timeout=30)
        stop_as_systemd_does(name, server)
        seconds_skipped = (DRAIN_SECONDS - 1) * (2 if command[-1] == "serve" else 1)  # its front, then its daemon
        assert server.popen.wait(int(unit_values(name, "TimeoutStopSec")[0]) - seconds_skipped) == 0
        assert "error" in list(events(stream))[-1]
    finally:
        server.kill()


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
            copy_as_docker_does(argument, source)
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
    start, reload = (unit_command(UNITS[0], setting) for setting in ("ExecStart", "ExecReload"))
    server = Process(start, tmp_path / "log", environment)
    try:
        wait_until(lambda: "is running at" in server.log, "the greeting", 60)
        wait_until(lambda: requests.get(f"{url}/ready", timeout=5).ok, "the server to be ready")
        subprocess.run(reload, env=os.environ | environment, check=True)
        body = {"messages": [{"role": "user", "content": "hi"}], "stream": True, "max_tokens": 5}
        stream = requests.post(f"{url}/v1/chat/completions", json=body, stream=True, timeout=30)
        status = subprocess.run([start[0], "status", "--json"], env=os.environ | environment, capture_output=True)
        assert [entry["busy"] for entry in json.loads(status.stdout)["backends"]] == [1]  # from the private Redis

        stop_as_systemd_does(UNITS[0], server)
        wait_until(lambda: not is_listening(url), "the drain to begin")
        may_finish.set()
        assert text_of(events(stream)) == counting(5)
        assert server.popen.wait(30) == 0
    finally:
        server.kill()
