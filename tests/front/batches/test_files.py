"""Uploading, listing, fetching and expiring files."""

import socket
from urllib.parse import urlsplit

import openai
import pytest
import requests

from tests.front.dialects.chat_scripts import streams
from tests.support.batches import chat_line, ended, jsonl, start, upload, wait_for
from tests.support.waiting import wait_until

NAMES = ("ann", "bob", "lister", "hoarder", "leaver")
BACKEND = {"owner": "llamacpp"}
SETTINGS = {
    "keys": [*({"name": name, "key": name} for name in NAMES), {"name": "ui", "key": "ui", "per_user": True}],
    "batches": {"folder": "shared/files", "max_file_mb": 1, "max_mb_per_client": 2.5, "keep_days": 2},
}
MEGABYTE = b"x" * 2**20


def on_disk(stack, name):
    return stack.folder / "data/shared/files/v1" / name


def test_a_file_comes_back_as_it_was_sent_and_only_its_owner_can_read_the_disk(stack):
    client, data = stack.openai("ann"), bytes(range(256)) * 1200 + b"\r\n--\r\n"
    file = client.files.create(file=('../한 "é".jsonl', data), purpose="batch")
    assert (file.bytes, file.filename, file.status) == (len(data), '../한 "é".jsonl', "processed")
    assert file.expires_at - file.created_at == 2 * 86400
    assert client.files.retrieve(file.id) == file
    assert client.files.content(file.id).content == data
    assert on_disk(stack, file.id).stat().st_mode & 0o077 == 0
    assert client.files.delete(file.id).deleted
    assert not on_disk(stack, file.id).exists()
    assert stack.get(f"/v1/files/{file.id}", key="ann").status_code == 404


@pytest.mark.parametrize(
    ("method", "path"),
    [
        *(("GET", "/v1/files/{file}"), ("GET", "/v1/files/{file}/content"), ("DELETE", "/v1/files/{file}")),
        *(("GET", "/v1/batches/{batch}"), ("POST", "/v1/batches/{batch}/cancel"), ("POST", "/v1/batches")),
    ],
)
@pytest.mark.parametrize("other", [{"Authorization": "Bearer bob"}, {"X-OpenWebUI-User-Id": "two"}])
def test_what_belongs_to_somebody_else_answers_as_an_unknown_id_does(stack, method, path, other):
    own = {"Authorization": "Bearer ui", "X-OpenWebUI-User-Id": "one"}
    client = stack.openai("ui").with_options(default_headers=own)
    batch = start(client, b"")

    def ask(file, batch):
        url, body = stack.url + path.format(file=file, batch=batch), {"input_file_id": file}
        response = requests.request(method, url, json=body, headers=own | other, timeout=30)
        return response.status_code, response.text.replace(file, "ID").replace(batch, "ID")

    answer = ask(batch.input_file_id, batch.id)
    assert answer == ask("file-" + "0" * 30, "batch_" + "0" * 30)
    assert answer[0] == 404
    assert stack.get("/v1/files", headers=own | other).json()["data"] == []
    assert stack.get("/v1/batches", headers=own | other).json()["data"] == []


def test_lists_page_in_either_order_even_while_files_are_deleted(stack):
    client = stack.openai("lister")
    ids = [upload(client, [chat_line(0)]).id for _ in range(5)]
    assert [file.id for file in client.files.list(limit=2)] == ids[::-1]
    assert client.files.list(purpose="batch_output").data == []
    assert [client.files.delete(file.id).id for file in client.files.list(limit=2, order="asc")] == ids


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        ({"files": {"file": MEGABYTE + b"x"}, "data": {"purpose": "batch"}}, 413, "batches.max_file_mb"),
        ({"files": {"file": MEGABYTE + MEGABYTE[:100_000]}, "data": {"purpose": "batch"}}, 413, "batches.max_file_mb"),
        ({"files": {"file": b"x"}, "data": {"purpose": "fine-tune"}}, 400, "'purpose' must be batch"),
        ({"files": {"other": b"x"}, "data": {"purpose": "batch"}}, 400, "'file'"),
        ({"files": [("file", b"x"), ("file", b"y")], "data": {"purpose": "batch"}}, 400, "one file"),
        ({"files": {"file": b"x"}, "data": {"purpose": "batch", "expires_after[seconds]": "soon"}}, 400, "expires"),
        ({"json": {"purpose": "batch"}}, 400, "multipart/form-data"),
    ],
)
def test_a_bad_upload_names_its_cause_and_leaves_nothing(stack, sent, status, cause):
    before = set(on_disk(stack, "").glob("file-*"))
    response = requests.post(stack.url + "/v1/files", headers={"Authorization": "Bearer bob"}, timeout=30, **sent)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    assert set(on_disk(stack, "").glob("file-*")) == before


def test_a_client_that_leaves_in_mid_upload_leaves_nothing(stack):
    parts, before = urlsplit(stack.url), set(on_disk(stack, "").glob("file-*"))
    head = (
        f"POST /v1/files HTTP/1.1\r\nHost: {parts.netloc}\r\nAuthorization: Bearer leaver\r\nContent-Length: 900000\r\n"
        "Content-Type: multipart/form-data; boundary=b\r\n\r\n"
        '--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'
    )
    with socket.create_connection((parts.hostname, parts.port)) as connection:
        connection.sendall(head.encode() + MEGABYTE[:700_000])
        (partial,) = wait_until(lambda: set(on_disk(stack, "").glob("file-*")) - before)
        assert stack.openai("leaver").files.list().data == []
    wait_until(lambda: not partial.exists(), "the partial file to go")


def test_a_clients_files_are_limited_and_results_that_outgrow_the_limit_hold_its_batch(stack, backend):
    client = stack.openai("hoarder")
    first, _ = upload(client, MEGABYTE), upload(client, MEGABYTE)
    with pytest.raises(openai.APIStatusError, match=r"2\.5 MB \(batches\.max_mb_per_client\)"):
        upload(client, MEGABYTE)
    assert upload(stack.openai("ann"), MEGABYTE).bytes == 2**20

    def long_reply(call):
        call.wait(seconds=0.1)
        streams("x" * 30_000)(call)

    backend.script = long_reply
    batch = start(client, [chat_line(number) for number in range(36)])
    held = wait_for(client, batch, lambda latest: "max_mb_per_client" in getattr(latest, "hold_reason", ""))
    assert held.request_counts.completed < 36
    client.files.delete(first.id)
    assert ended(client, batch).request_counts.completed == 36


def test_files_expire_but_not_from_under_a_batch(stack, backend):
    client, soon = stack.openai("ann"), {"anchor": "created_at", "seconds": 2}
    backend.script = lambda call: call.wait()
    idle, needed = (upload(client, jsonl([chat_line(0)]), expires_after=soon) for _ in range(2))
    batch = client.batches.create(
        input_file_id=needed.id, endpoint="/v1/chat/completions", completion_window="24h", output_expires_after=soon
    )
    with pytest.raises(openai.ConflictError, match=batch.id):
        client.files.delete(needed.id)
    wait_until(lambda: not on_disk(stack, idle.id).exists(), "the idle file to expire")
    assert on_disk(stack, needed.id).exists()
    client.batches.cancel(batch.id)
    ended(client, batch)
    wait_until(lambda: not on_disk(stack, needed.id).exists(), "the input to expire")
    wait_until(lambda: not list(on_disk(stack, batch.id).iterdir()), "the results to expire")


def test_a_compressed_upload_is_refused(stack):
    headers = {"Authorization": "Bearer ann", "Content-Encoding": "gzip"}
    reply = requests.post(stack.url + "/v1/files", {"purpose": "batch"}, files={"file": b"{}"}, headers=headers)
    assert (reply.status_code, reply.json()["error"]["code"]) == (415, "unsupported_encoding")
    assert "uncompressed" in reply.json()["error"]["message"]
