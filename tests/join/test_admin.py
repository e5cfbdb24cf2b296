"""Managed join tokens, and draining by name."""

import json
import socket
import subprocess
import threading
from urllib.parse import quote

import pytest
import requests

from tests.support.clients import content_of, events, text_of
from tests.support.joining import state_of
from tests.support.processes import LLM_SERVER
from tests.support.scripted import counting
from tests.support.waiting import wait_until


def run(stack, *words, status=0):
    done = subprocess.run([*LLM_SERVER, *map(str, words), "--config", stack.path], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout.strip()


def api(stack, method, path, body=None):
    headers = {"Authorization": f"Bearer {stack.settings['admin_key']}"}
    return requests.request(method, f"{stack.url}/admin/api/{path}", json=body, headers=headers, timeout=30)


def test_a_token_is_made_backed_up_and_revoked_by_command(site, rig, join, tmp_path):
    token, engine = run(site, "join-tokens", "add", "slurm", "--models", "m,big-*", "--max-workers", 5), rig.backend()
    worker = join(site, engine, "node", token=token, wait="slurm")
    assert content_of(site.chat(model="m")) == counting(3)
    listed = api(site, "GET", "join-tokens").json()["join_tokens"]
    assert [(each["name"], each["max_workers"], each["workers"]) for each in listed] == [
        ("lab", 64, 0),
        ("slurm", 5, 1),
    ]
    assert "big-*" in run(site, "join-tokens", "list")
    run(site, "backup", backup := tmp_path / "backup.json")
    assert token not in backup.read_text()

    run(site, "join-tokens", "revoke", "slurm")
    assert worker.popen.wait(10) == 1
    run(site, "restore", backup)
    assert [each["name"] for each in api(site, "GET", "join-tokens").json()["join_tokens"]] == ["lab"]
    trail = api(site, "GET", "audit?search=join_token:slurm").json()["entries"]
    assert [entry["action"] for entry in trail] == ["join_token.revoke", "join_token.add"]
    assert token not in site.logs + json.dumps(trail)

    elsewhere = rig.stack()
    (damaged := tmp_path / "damaged.json").write_text(
        backup.read_text().replace('"max_workers": 5', '"max_workers": 0')
    )
    assert "In join_tokens[0]" in run(elsewhere, "restore", damaged, status=1)
    run(elsewhere, "restore", backup)
    join(elsewhere, engine, "node", token=token, wait="slurm")


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"name": "lab", "models": ["m"]}, 409, "name"),
        ({"name": "a/b", "models": ["m"]}, 400, "name"),
        ({"name": "a"}, 400, "models"),
        ({"name": "a", "models": []}, 400, "models"),
        ({"name": "a", "models": ["m"], "max_workers": 0}, 400, "max_workers"),
        ({"name": "a", "models": ["m"], "token": "mine"}, 400, "token"),
    ],
)
def test_a_mistake_in_a_new_token(site, body, status, param):
    refused = api(site, "POST", "join-tokens", body)
    assert (refused.status_code, refused.json()["error"]["param"]) == (status, param)


def test_only_a_managed_token_can_be_revoked(site):
    assert api(site, "DELETE", "join-tokens/lab").json()["error"]["code"] == "in_config"
    assert api(site, "DELETE", "join-tokens/nobody").status_code == 404


def test_drain_and_resume_take_a_name_and_a_drain_outlasts_a_workers_restart(site, rig, join, background):
    engine, go_on = rig.backend(models=["qwen-d"]), threading.Event()
    engine.script = lambda call: call.count(before_token=lambda number: number == 1 and call.wait(go_on))
    worker = join(site, engine, "desk")
    reply = site.chat(model="qwen-d", stream=True)
    draining = background(run, site, "drain", "lab/desk", "--wait")
    wait_until(lambda: state_of(site, "lab/desk")["drained"])
    with pytest.raises(TimeoutError):
        draining.result(1)
    go_on.set()
    assert text_of(events(reply)) == counting(3)
    assert draining.result(30) == "lab/desk is drained."

    assert worker.terminate() == 0
    join(site, engine, "desk")
    waiting = background(site.chat, model="qwen-d")
    site.wait_for_waiting(1)
    assert run(site, "resume", "lab/desk") == "lab/desk is resumed."
    assert content_of(waiting.result()) == counting(3)
    assert "lab/desk" in run(site, "drain", "lab/typo", status=1)


def test_the_api_takes_a_name_a_url_or_an_id(site, rig):
    engine = rig.backend()
    site.save(cluster=[{"backend_url": engine.url, "name": "gpu 1"}])
    backend_id = wait_until(lambda: state_of(site, "gpu 1").get("id"))
    for name in ("gpu 1", engine.url, backend_id):
        for action in ("drain", "resume"):
            answer = api(site, "POST", f"backends/{quote(name, safe='')}/{action}")
            assert answer.json() == {"id": backend_id, "drained": action == "drain"}
            assert not answer.history
    site.save(cluster=[])


def test_what_was_drained_under_an_id_without_its_machine_stays_drained(rig):
    """0.2.0 gave a backend with `runs_on` the id that one without it still has."""
    engine = rig.backend()
    stack = rig.stack(engine, admin_key="admin")
    former = api(stack, "POST", f"backends/{quote(engine.url, safe='')}/drain").json()["id"]
    stack.fronts[0].kill()
    stack.save(cluster=[{"backend_url": engine.url, "runs_on": socket.gethostname()}])
    stack.fronts[0].start()
    wait_until(lambda: [each["drained"] for each in stack.backends() if each["id"] != former] == [True])
