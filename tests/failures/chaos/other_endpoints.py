"""The requests of a chaos run that generate no text. Each has an answer that only its own input gives."""

import json
from typing import NamedTuple

import requests

from tests.failures.listeners import PATIENCE_SECONDS, Heard

KINDS = {kind: kind for kind in ("embedding", "rerank", "transcription", "speech", "image")}  # by model


class Exchange(NamedTuple):
    asked: dict  # options of requests.post
    answer: object  # the engine's. The client must get these bytes, or each of these fields


def _exchanges(name):
    number, size = 100_000 + int(name[:4], 16), 20_000 if name[0] in "0123" else 8  # some are too large for an inbox
    embedding = {"object": "embedding", "index": 0, "embedding": [number] * size}
    return {
        "/v1/embeddings": Exchange({"json": {"model": "embedding", "input": name}}, {"data": [embedding]}),
        "/v1/rerank": Exchange(
            {"json": {"model": "rerank", "query": name, "documents": ["one"], "return_documents": False}},
            {"results": [{"index": 0, "relevance_score": number}]},
        ),
        "/v1/audio/transcriptions": Exchange(
            {"data": {"model": "transcription", "prompt": name}, "files": {"file": ("a.wav", b"\0\xff" * 4 * size)}},
            {"text": name},
        ),
        "/v1/audio/speech": Exchange({"json": {"model": "speech", "input": name, "voice": "a"}}, name.encode() * 99),
        "/v1/images/generations": Exchange({"json": {"model": "image", "prompt": name}}, {"data": [{"url": name}]}),
    }


PATHS = tuple(_exchanges("ffff"))


def name_in(call):
    given = call.body.get("input") or call.body.get("query") or call.body["prompt"]
    return given[0] if isinstance(given, list) else given


def answer(call):
    if isinstance(given := _exchanges(name_in(call))[call.path].answer, bytes):
        call.write(given, b"audio/mpeg")
        call.end(marker=False)
    else:
        call.json(given)


def ask(url, path, name, headers):
    """Its text is the name if the answer is right, and else what came in its place."""
    heard, (asked, expected) = Heard(path, is_stream=False), _exchanges(name)[path]
    try:
        response = requests.post(url + path, headers=headers, timeout=PATIENCE_SECONDS, stream=True, **asked)
        heard.status, heard.headers = response.status_code, response.headers
        content = response.content
    except requests.Timeout:
        heard.lost = "hung"
    except requests.RequestException:
        heard.lost = "cut"
    else:
        if response.ok:
            is_bytes = isinstance(expected, bytes)
            is_right = content == expected if is_bytes else expected.items() <= json.loads(content).items()
            heard.text, heard.endings = name if is_right else repr(content[:300]), ["finish"]
        else:
            heard.fail(json.loads(content))
    return heard
