"""Records under `serve`, in backups, and from earlier releases."""

import io
import json
import shutil
import stat
from pathlib import Path

import psutil
import pytest

from llm_server.accounts.records import backup
from tests.records.helpers import ADMIN_KEY, admin, comparable, day, in_format_3, new_key, run, run_json, verdict
from tests.support.processes import LLM_SERVER, Process
from tests.support.waiting import wait_until

V1 = Path(__file__).parent / "fixtures" / "v1"  # never edit: every later release must open these
V2 = V1.with_name("v2")
V1_KEYS = {"ann": "sk-llm-fixture-ann", "Zoë": "sk-llm-fixture-zoe", "old": "sk-llm-fixture-old"}


def test_keys_and_usage_survive_killing_everything_and_move_with_a_backup(rig, site, tmp_path):
    first = site(cluster=[{"backend_url": rig.backend().url}])
    before = first.add_key("before", "--tokens-per-month", "100")
    first.start(until="/ready")
    assert first.chat(before).ok
    wait_until(lambda: run_json(first.config, "usage")["usage"], "the usage to be stored", 2)
    last = first.add_key("last")
    first.kill_everything()
    first.start()
    assert [first.get("/v1/models", key).status_code for key in (before, last, None)] == [200, 200, 401]
    assert first.get("/v1/usage", before).json()["month"]["remaining"] == 90
    assert "WARNING" not in first.server.log

    file = tmp_path / "backup.json"
    run(first.config, "backup", file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "--force" in run(first.config, "backup", file, succeeds=False).stderr
    second = site()
    for _ in range(2):
        run(second.config, "restore", file)
    assert second.contents() == first.contents()
    assert run_json(second.config, "keys", "list")["keys"][0]["tokens_this_month"] == 10
    assert run_json(second.config, "usage")["usage"][0]["day"] == day()

    copy = site()
    shutil.copytree(first.data_dir, copy.data_dir, symlinks=True)
    run(copy.config, "keys", "revoke", "last")
    assert [entry["status"] for entry in run_json(first.config, "keys", "list")["keys"]] == ["active", "active"]


def test_a_redis_that_outlived_its_serve_is_stopped_by_the_next(site):
    place = site()
    place.start()
    key = place.add_key("ann")
    orphans = [child for child in psutil.Process(place.server.popen.pid).children() if "-server" in child.name()]
    place.kill_everything(sparing=orphans.__contains__)
    try:
        place.start()
        assert len(orphans) == 2
        assert place.get("/v1/models", key).ok
        wait_until(lambda: not any(o.is_running() and o.status() != "zombie" for o in orphans), "the orphans to stop")
    finally:
        for orphan in filter(psutil.Process.is_running, orphans):
            orphan.kill()


@pytest.mark.parametrize("command", ["serve", "web"])
def test_with_redis_url_the_commands_find_the_records_before_during_and_after(site, redis, command):
    place = site(redis_url=redis.url)
    before = place.add_key("before")
    place.start(command)
    during = place.add_key("during")
    assert [place.get("/v1/usage", key).json()["key"] for key in (before, during)] == ["before", "during"]
    place.kill_everything()
    assert [entry["name"] for entry in run_json(place.config, "keys", "list")["keys"]] == ["before", "during"]
    assert (place.data_dir / "records").exists() == (command == "serve")


def test_commands_at_the_same_time_need_no_server(site):
    place = site()
    words = [*LLM_SERVER, "keys", "add", "--config", place.config]
    commands = [Process([*words, name], place.folder / name) for name in "abc"]
    assert [command.popen.wait(60) for command in commands] == [0, 0, 0]
    assert [entry["name"] for entry in run_json(place.config, "keys", "list")["keys"]] == ["a", "b", "c"]


def test_the_backup_of_version_1_opens(site):
    place = site()
    run(place.config, "restore", V1 / "backup.json")
    assert place.contents() == in_format_3(V1 / "backup.json")


def test_the_data_directory_of_version_1_opens(site):
    place = site(trusted_proxies=["127.0.0.1"])
    shutil.copytree(V1 / "records", place.data_dir / "records")
    place.start()
    assert [place.get("/v1/models", key).status_code for key in (*V1_KEYS.values(), None)] == [200, 200, 401, 401]
    assert place.get("/v1/usage", V1_KEYS["ann"]).json()["day"]["limit"] == 1000
    assert place.get("/v1/models", V1_KEYS["ann"], **{"X-Forwarded-For": "192.0.2.9"}).status_code == 403
    assert place.contents() == in_format_3(V1 / "backup.json")


def test_the_backup_of_version_2_opens(site):
    place = site()
    run(place.config, "restore", V2 / "backup.json")
    assert place.contents() == in_format_3(V2 / "backup.json")


def test_the_data_directory_of_version_2_opens(site):
    sign_on = {"headers": {"user": "Remote-User"}, "allow": "students", "lapse_days": 3650}
    place = site(trusted_proxies=["127.0.0.1"], sign_on=sign_on)
    shutil.copytree(V2 / "records", place.data_dir / "records")
    place.start()
    assert place.get("/v1/usage", "sk-llm-fixture-s01").json()["day"]["limit"] == 500
    assert place.get("/v1/usage", "sk-llm-fixture-ada").json()["user"] == "Ada L."
    assert place.get("/v1/models", V1_KEYS["Zoë"], **{"X-OpenWebUI-User-Id": "eve"}).status_code == 403
    months = run_json(place.config, "usage", "--since", "2026-01-01", "--by", "month,user")["usage"]
    assert [(row["month"], row["user"], row["requests"]) for row in months] == [
        ("2026-01", None, 6),
        ("2026-02", None, 1),
        ("2026-02", "Ada L.", 4),
        ("2026-02", "Eve", 2),
    ]
    assert place.contents() == in_format_3(V2 / "backup.json")


def test_records_that_were_left_behind_keep_the_proxy_closed_and_can_be_fetched(site, redis):
    place = site()
    key = place.add_key("ann")
    place.config.write_text(f"{place.config.read_text()}redis_url: {redis.url}\n")
    place.start("web")
    assert [place.get("/v1/models", offered).status_code for offered in (key, None)] == [401, 401]
    wait_until(lambda: "backup --left-behind" in place.server.log, "a warning")
    run(place.config, "restore", "-", stdin=run(place.config, "backup", "--left-behind", "-").stdout)
    assert place.get("/v1/models", key).ok


def test_restoring_undoes_no_revocation_and_replaces_no_key(site, redis):
    place = site(records_url=redis.url)
    place.add_key("ann")
    before = place.contents()
    assert "'ann'" in run(place.config, "restore", V1 / "backup.json", succeeds=False).stderr
    assert place.contents() == before
    run(place.config, "keys", "revoke", "ann")
    run(place.config, "restore", V1 / "backup.json")
    run(place.config, "keys", "revoke", "Zoë")
    run(place.config, "keys", "update", "ann", "--priority", "77")
    changed = place.contents()
    run(place.config, "restore", V1 / "backup.json")
    assert place.contents() == changed


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ('"format": 1', '"format": 4', "Upgrade llm-server"),
        ("llm-server-backup", "other", "not written by"),
        ("\n]}", "", "cut short"),
        ('"revoked": "', '"revokd": "', "revokd"),
        ('"priority": 10', '"priority": "high"', "priority"),
        ('"requests": 3', '"requests": -3', "usage["),
        ('"requests": 3', '"requests": 3, "cost": 0.1', "cost"),
        ('"bans": [', '"bands": [', "bands"),
        ("\n]}", "\n]}{}", "Extra data"),
        ("192.0.2.0/24", "192.0.2.0/99", "bans["),
    ],
)
def test_a_bad_backup_restores_nothing(site, old, new, says):
    place, text = site(), (V1 / "backup.json").read_text()
    assert says in run(place.config, "restore", "-", stdin=text.replace(old, new), succeeds=False).stderr
    assert not place.data_dir.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_backup_opens_as_editors_and_shells_save_it(encoding, monkeypatch):
    monkeypatch.setattr(backup, "READ_BYTES", 7)
    text = json.dumps(json.loads((V2 / "backup.json").read_bytes()), indent=2, sort_keys=True, ensure_ascii=False)
    with backup.read(io.BytesIO(text.replace("\n", "\r\n").encode(encoding))) as (saved, _):
        backup.write(saved, again := io.BytesIO())
    assert comparable(json.loads(again.getvalue())) == in_format_3(V2 / "backup.json")


def test_costs_links_rotations_and_the_audit_trail_move_with_a_backup(rig, site, redis, tmp_path):
    stack = rig.stack(rig.backend(), admin_key=ADMIN_KEY, prices={"m": {"input": 0.0375, "output": 10**9}})
    key, _ = new_key(stack, "ann", per_model={"m": {"budget_per_month": 3000}}), new_key(stack, "ann-2")
    assert stack.chat(key=key).ok
    wait_until(lambda: run_json(stack.path, "usage")["usage"], "the usage to be stored")
    key = run(stack.path, "keys", "rotate", "ann").stdout.strip()
    assert admin(stack, "POST", "links", {"clients": ["key:ann", "key:ann-2"]}).ok
    run(stack.path, "backup", file := tmp_path / "backup.json")
    saved = json.loads(file.read_bytes())
    assert saved["usage"][0]["cost"] == "3000.0000002625"
    assert {"key.add", "key.rotate"} <= {entry["action"] for entry in saved["audit"]}
    place = site(records_url=redis.url)
    for _ in range(2):
        run(place.config, "restore", file)
    assert place.contents() == comparable(saved)
    moved = rig.stack(rig.backend(), redis=redis, prices={"m": {"input": 1}})
    assert verdict(moved.chat(key=key)) == (429, "insufficient_quota")
