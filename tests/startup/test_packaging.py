"""The package as it is installed elsewhere."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.processes import Process
from tests.support.scripted import counting
from tests.support.terminal import paste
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


@pytest.mark.large
def test_a_source_archive_takes_nothing_that_an_admin_left_in_the_checkout(tmp_path):
    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    private = {"records.json", "keys.csv", "config/other.yml", "deploy/config/config.yml"}
    for name in private:
        (copy / name).write_text("secret")
    subprocess.run([sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, copy], check=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        assert private.isdisjoint(name.partition("/")[2] for name in archive.getnames())


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """An environment outside the checkout, with the package and nothing else."""
    folder = tmp_path_factory.mktemp("installed")

    def run(*command):
        subprocess.run(command, check=True, cwd=folder, capture_output=True)

    if request.param == "wheel":
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the source archive
    package = next(folder.glob("*.whl")) if request.param == "wheel" else f"git+file://{ROOT}"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    pip = (sys.executable, "-m", "pip", "--python", "env/bin/python")
    run(*pip, "install", "--no-compile", "-c", ROOT / "requirements.txt", package)
    (folder / "env/redis").symlink_to(Path(sys.prefix, "redis"))
    return folder / "env"


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.large
class TestInstalled:
    def test_serve_works(self, installed, tmp_path, rig):
        command = [installed / "bin/llm-server", "serve", "--listen", str(free_port())]
        env = {"XDG_DATA_HOME": str(tmp_path), "HOME": str(tmp_path), "PYTHONPATH": ""}
        alone = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
        assert ".[engine]" in alone.stderr
        serve = Process([*command, "--backend", rig.backend().url], tmp_path / "log", env, tmp_path)
        try:
            curl = wait_until(lambda: re.search(r"curl .*", serve.log), "the greeting", 120)[0]
            assert counting(40) in paste(curl)
            assert "<title>" in paste(f"curl -s 127.0.0.1:{command[-1]}/")
            for file in ("katex/katex.mjs", "markdown-it/browser/markdown-it.esm.min.mjs"):
                assert "text/javascript" in paste(f"curl -sI 127.0.0.1:{command[-1]}/static/vendor/{file}")
        finally:
            serve.terminate()

    def test_it_says_its_version(self, installed):
        assert output(installed, "llm-server", "--version").split()[-1] == PROJECT["version"]

    def test_every_file_that_the_code_names_is_shipped(self, installed):
        code = "".join(path.read_text() for path in (ROOT / "llm_server").rglob("*.py"))
        named = {*re.findall(r"docs/[\w/-]+\.md", code), *re.findall(r'shipped\("([^"]+)"', code)}
        folder = Path(
            output(installed, "python", "-c", "from llm_server.runtime.shipped import shipped; print(shipped(''))")
        )
        assert folder.is_relative_to(installed)
        assert [name for name in (*named, "config/config.example.yml") if not (folder / name).is_file()] == []

    def test_nobodys_own_config_is_shipped(self, installed):
        assert list(installed.glob("lib/*/site-packages/llm_server/**/config.yml")) == []


def output(environment, program, *words):
    command = [environment / "bin" / program, *words]
    return subprocess.check_output(command, cwd=environment, env=os.environ | {"PYTHONPATH": ""}, text=True).strip()
