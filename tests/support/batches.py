"""Making batches with the official client, and reading their results."""

import json

from tests.support.waiting import wait_until

CHAT = "/v1/chat/completions"
ENDINGS = ("completed", "failed", "expired", "cancelled")


def chat_line(name, text=None, **fields):
    body = {"messages": [{"role": "user", "content": text or str(name)}], **fields}
    return {"custom_id": str(name), "method": "POST", "url": CHAT, "body": body}


def jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


def upload(client, lines, **options):
    data = lines if isinstance(lines, bytes) else jsonl(lines)
    return client.files.create(file=("requests.jsonl", data), purpose="batch", **options)


def start(client, lines, endpoint=CHAT, window="24h", **options):
    file = upload(client, lines)
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window=window, **options)


def wait_for(client, batch, condition, timeout=40):
    def reached():
        latest = client.batches.retrieve(batch.id)
        return latest if condition(latest) else None

    return wait_until(reached, f"{batch.id} to get there", timeout)


def ended(client, batch, timeout=40):
    return wait_for(client, batch, lambda latest: latest.status in ENDINGS, timeout)


def lines_of(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).content.splitlines()] if file_id else []


def text_in(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]
