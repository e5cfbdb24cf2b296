"""A command loads only the libraries that it uses, since loading them is most of its time."""

import subprocess
import sys

import pytest

SERVERS = {"flask", "gunicorn", "gevent", "requests", "prometheus_client", "numpy"}


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [("--help", {*SERVERS, "pydantic", "redis"}), ("serve", {*SERVERS, "redis"})]
    + [(command, SERVERS) for command in ("keys", "usage", "status")],
)
def test_a_command_imports_no_library_that_it_does_not_use(words, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "llm_server", words, "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in imported
    assert imported & unwanted == set()
