import pytest
from click.testing import CliRunner

from llm_server.cli import main


@pytest.fixture
def run_on(tmp_path):
    """Runs a command on a config file with this content."""

    def run(content, *words):
        (path := tmp_path / "config.yml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return CliRunner().invoke(main, [*words, "--config", str(path)])

    return run
