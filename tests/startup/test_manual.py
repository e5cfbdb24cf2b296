"""The manual's commands work, its examples load, and its links lead somewhere."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import yaml

from llm_server.settings.loading import Source
from tests.support.processes import Process
from tests.support.terminal import paste
from tests.support.waiting import free_port, wait_until

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES.append(ROOT / "bench/README.md")
INDEX = ROOT / "docs/README.md"
OTHER_PROGRAMS = re.compile(r"(?m)^(scrape_configs:|requestOverrides:|schema: v1$)")


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def readme_commands():
    return [line.partition("#")[0].strip() for line in blocks(ROOT / "README.md", "sh")[0].splitlines()]


def test_every_yaml_example_loads(monkeypatch):
    examples = [text for page in PAGES for text in blocks(page, "yaml") if not OTHER_PROGRAMS.search(text)]
    assert len(examples) >= 5
    for name in re.findall(r"\$\{(\w+)\}", "".join(examples)):
        monkeypatch.setenv(name, name.lower())
    for text in examples:
        assert Source().parse(text.encode()).model_fields_set >= yaml.safe_load(text).keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if heading else []
        assert not heading or heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_index_leads_to_every_page():
    linked = {(ROOT / "docs" / path).resolve() for path in re.findall(r"\]\(([^)#]+)", INDEX.read_text())}
    assert {page.resolve() for page in PAGES if page.parent != ROOT and page.name != INDEX.name} - linked == set()


def test_ci_runs_the_readmes_test_command():
    assert f"exec {readme_commands()[1]}\n" in (ROOT / ".ci/run").read_text()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.large
def test_the_readmes_first_command_gives_a_real_reply_in_a_fresh_copy(tmp_path):
    copy = tmp_path / "fresh copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "config.yml", "data", "tests"))
    # Without this environment's own programs, as on a newcomer's machine.
    path = [folder for folder in os.environ["PATH"].split(os.pathsep) if not folder.startswith(sys.prefix)]
    env = {"PATH": os.pathsep.join(path), "XDG_DATA_HOME": str(tmp_path)}
    run = Process([*readme_commands()[0].split(), "--listen", free_port()], tmp_path / "log", env, copy)
    try:
        wait_until(lambda: "curl http" in run.log or run.popen.poll() is not None, "the greeting", 1500)
        assert "curl http" in run.log, run.log
        assert "small model for trying things out" in run.log
        assert "Paris" in paste(re.search(r"curl http.*", run.log)[0])
    finally:
        run.signal_group(signal.SIGINT)
    assert run.popen.wait(60) == 0
