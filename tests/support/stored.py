"""What a server keeps of files, batches and responses."""

import contextlib

from llm_server.tasks.records import ENTRIES


def stored_keys(stack):
    return stack.redis.client.keys(ENTRIES.removesuffix("entries") + "*")


def stored_files(stack):
    return [path for path in (stack.folder / "data/batches").rglob("*") if path.is_file()]


def text_on_disk(stack):
    text = b""
    for path in stored_files(stack):
        with contextlib.suppress(FileNotFoundError):
            text += path.read_bytes()
    return text.decode()
