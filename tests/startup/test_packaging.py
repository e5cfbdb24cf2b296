"""The package as it is installed elsewhere."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.processes import Process
from tests.support.scripted import counting
from tests.support.waiting import free_port, wait_until

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pins(name):
    lines = [line for line in (ROOT / name).read_text().splitlines() if not line.startswith("#")]
    return dict(line.partition(";")[0].split("==") for line in lines)


def test_the_pins_agree_with_the_project():
    extras = PROJECT["optional-dependencies"]
    proxy = pins("requirements.txt")
    everything = proxy | pins("requirements-extras.txt")
    for wanted, pinned in [(PROJECT["dependencies"], proxy), (extras["engine"] + extras["dev"], everything)]:
        for requirement in map(Requirement, wanted):
            name = canonicalize_name(requirement.name)
            assert name == "llm-server" or pinned[name] in requirement.specifier


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.large)])
def test_serve_works_when_installed_outside_the_checkout(source, tmp_path, rig):
    def run(*command):
        subprocess.run(command, check=True, cwd=tmp_path, capture_output=True)

    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    pip = (sys.executable, "-m", "pip", "--python", "env/bin/python")
    run(*pip, "install", "--no-compile", "-c", ROOT / "requirements.txt", package)

    command = [tmp_path / "env/bin/llm-server", "serve", "--listen", str(free_port())]
    env = {"XDG_DATA_HOME": str(tmp_path), "HOME": str(tmp_path)}
    if not shutil.which("redis-server"):
        (tmp_path / "env/redis").symlink_to(Path(sys.prefix, "redis"))
    assert ".[engine]" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    serve = Process([*command, "--backend", rig.backend().url], tmp_path / "log", env, tmp_path)
    try:
        curl = wait_until(lambda: re.search(r"curl .*", serve.log), "the greeting", 120)[0]
        assert counting(40) in subprocess.getoutput(curl)
        assert "<title>" in subprocess.getoutput(f"curl -s 127.0.0.1:{command[-1]}/")
    finally:
        serve.terminate()
