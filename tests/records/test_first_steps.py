"""What the commands tell an admin who is new to them."""

import pytest

from tests.records.conftest import Site
from tests.records.helpers import run
from tests.support.processes import RedisServer


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-steps")
    records = RedisServer(folder)
    yield Site(folder / "site", records_url=records.url).config
    records.kill()


@pytest.mark.parametrize("command", ["list", "revoke"])
def test_a_mistyped_group_is_named_as_such(config, command):
    assert "No group is named 'typo'" in run(config, "keys", command, "--group", "typo", succeeds=False).output


def test_a_bad_model_is_blamed_on_its_field(config):
    assert "'models' must" in run(config, "keys", "add", "x", "--models", "a,", succeeds=False).output


def test_a_list_has_a_largest_size(config):
    result = run(config, "keys", "add", "--from", "-", stdin=b"a" * (32 * 2**20 + 1), succeeds=False)
    assert "over 32 MB" in result.output


def test_wide_names_line_up(config):
    run(config, "keys", "add", "山田太郎", "abcdefgh")
    narrow, wide = run(config, "keys", "list").stdout.splitlines()[1:]
    assert narrow.startswith("abcdefgh  active")
    assert wide.startswith("山田太郎  active")
