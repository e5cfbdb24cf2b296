"""`start` and `stop` as people write them."""

import os

import pytest

from llm_server.settings.document import ConfigError
from llm_server.settings.loading import Source
from llm_server.settings.values import program_of


def parse(lines):
    return Source().parse(f"cluster:\n  - backend_url: gpu:9001\n    {lines}\n".encode()).cluster[0]


@pytest.mark.parametrize(
    "written",
    [
        "run 'my model' --port 9001",
        "[run, my model, --port, 9001]",
        "|\n      run 'my model' \\\n        # --verbose\n        --port 9001",
        ">\n      run 'my model' \\\n      --port 9001",
        'run "my model" \\\r\n      --port 9001',
    ],
)
def test_every_spelling_of_a_command_gives_the_same_words(written):
    assert parse(f"models: m\n    start: {written}").start == ("run", "my model", "--port", "9001")


def test_a_leading_variable_and_a_home_directory_mean_what_they_do_in_a_terminal():
    start = parse("models: m\n    start: GPU=1 HF_HOME=~/hf run ~/m.gguf *").start
    home = os.path.expanduser("~")
    assert start == ("env", "GPU=1", f"HF_HOME={home}/hf", "run", f"{home}/m.gguf", "*")
    assert program_of(start) == "run"


@pytest.mark.parametrize(
    ("lines", "advice"),
    [
        ("start: run", "list its `models`"),
        ("stop: halt", "needs a `start`"),
        ("models: m\n    start: cd models && run", "no shell"),
        ("models: m\n    start: run 2>&1", "no shell"),
        ("models: m\n    start: run 'it", "not closed"),
        ("models: m\n    start: []", "a program and its arguments"),
    ],
)
def test_a_command_that_cannot_work_is_refused_with_its_fix(lines, advice):
    with pytest.raises(ConfigError, match=advice):
        parse(lines)
