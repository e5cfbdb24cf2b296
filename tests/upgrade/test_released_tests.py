"""0.1.0's own tests of the HTTP API, against this release. differences.py explains each one that fails,
and plugin.py what is changed for them.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.installs import REPOSITORY
from tests.upgrade.differences import DIFFERENCES

pytestmark = [pytest.mark.large, pytest.mark.timeout(900)]

FRONT_DOOR = {
    "proxy": "affinity backend_faults bad_requests cancelling cluster http limits openai reload scheduler",
    "dialects": "anthropic every_dialect front_ends responses websocket",
    "backends": "adapters contract controller",
    "failures": "failover rude_clients",
    "records": "admin_access keys",
    "watching": "admin public",
    "engine": "fastchat_worker openai_routes",
}
FILES = [f"{folder}/test_{name}.py" for folder, names in FRONT_DOOR.items() for name in names.split()]
# Their stand-in counts a call as open though the proxy hung up before it was read, as happens on a busy machine.
MISCOUNT = "[other for other in backend.open if other.is_open and not other.proxy_has_left] + [call]"
COUNT = "[each for each in (*backend.open, call) if each.is_open and not each.proxy_has_left]"


@pytest.fixture(scope="module")
def their_tests(released, tmp_path_factory):
    """That release's tests beside this one's code.

    The harness is ours, since it reads the queue's keys. It also clears the record of recent visitors between tests:
    this release would keep a spare slot for the previous test's clients.
    """
    folder = tmp_path_factory.mktemp("their-tests")
    shutil.copytree(released, folder, ignore=shutil.ignore_patterns("llm_server"), dirs_exist_ok=True)
    (folder / "llm_server").symlink_to(REPOSITORY / "llm_server")
    for name in ("tests/conftest.py", "tests/support/browser.py", "tests/support/stack.py"):
        shutil.copy(REPOSITORY / name, folder / name)
    stand_in = folder / "tests/support/scripted.py"
    text = stand_in.read_text()
    assert MISCOUNT in text
    stand_in.write_text(text.replace(MISCOUNT, COUNT))
    shutil.copy(Path(__file__).with_name("plugin.py"), folder / "tests/support")
    return folder


@pytest.mark.parametrize("file", FILES)
def test_only_the_explained_tests_fail(their_tests, tmp_path, file):
    options = ["-p", "tests.support.plugin", "-o", f"cache_dir={tmp_path}", "-m", "not slow and not large"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--timeout=400", *options, f"tests/{file}"]
    result = subprocess.run(command, cwd=their_tests, capture_output=True, text=True)
    assert result.returncode in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), result.stdout + result.stderr
    record = tmp_path / "v/cache/lastfailed"
    failed = {name.removeprefix("tests/") for name in json.loads(record.read_text())} if result.returncode else set()
    explained = {name for names in DIFFERENCES.values() for name in names if name.startswith(file)}
    assert failed == explained, result.stdout
