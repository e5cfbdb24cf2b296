"""The warning about an open proxy. No test listens beyond loopback, so this one calls it directly."""

from types import SimpleNamespace

import pytest
from gevent.event import Event

from llm_server.front.accounts.startup_warnings import warn_about_records
from llm_server.front.auth.access import Access
from llm_server.records.keys_and_bans import KeysAndBans, ManagedKey
from llm_server.records.store import Store
from llm_server.settings.model import Settings

MANAGED = KeysAndBans().with_keys([ManagedKey("0" * 64, "ann", "0000", "2026-01-01T00:00:00Z", None, 1, {})])


@pytest.mark.parametrize(
    ("given", "roster", "warns"),
    [
        ({"listen": "0.0.0.0:8400"}, KeysAndBans(), True),
        ({"listen": "[::]:8400", "auth_required": False}, MANAGED, True),
        ({"listen": "0.0.0.0:8400"}, MANAGED, False),
        ({"listen": "0.0.0.0:8400", "keys": [{"name": "a", "key": "b"}]}, KeysAndBans(), False),
        ({"listen": "127.0.0.1:8400"}, KeysAndBans(), False),
    ],
)
def test_listening_beyond_loopback_with_no_authentication(tmp_path, caplog, given, roster, warns):
    records = SimpleNamespace(access=Access(), has_read=Event(), store=Store(f"unix://{tmp_path}/absent.sock", 1))
    records.access.apply(roster)
    records.has_read.set()
    warn_about_records(Settings(data_dir=tmp_path, **given), records)
    assert ("with no authentication" in caplog.text) == warns
