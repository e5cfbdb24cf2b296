"""One client that sends large requests, in a process of its own so that it cannot stall the streams being timed.

`python -m bench.heavy_client PORT LOAD SCALE HEADERS` builds its bodies, prints a line, and sends them when it reads
one. It prints how many did not get the right answer, and the seconds that it took.
"""

import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import requests

from bench.bulk import VECTOR
from bench.engine import MODEL
from llm_server.protocol.bounds import MAX_MESSAGES, MAX_TOOLS

SENTENCE = "The quick brown fox jumps over the lazy dog. "


def text(size, start=""):
    return start + SENTENCE * (int(size) // len(SENTENCE))


def requests_of(load, scale, store):
    """The path, the body, how many copies of it go at once, and the statuses and least size of a right answer.

    `store` stores a response with that input, and returns its id.
    """
    inputs = round(2048 * scale)
    token_ids = [list(range(10_000, 10_512))] * round(254 * scale)  # 780 KB
    chat, responses, served, served_or_refused = "/v1/chat/completions", "/v1/responses", {200}, {200, 429}

    def continuing():
        return {"input": "Go on.", "previous_response_id": store(text(2e6 * scale)), "max_output_tokens": 2}

    def saying(size):
        return {"messages": [{"role": "user", "content": text(size * scale)}], "max_tokens": 2}

    def with_namespace(name, count):
        tools = [{"type": "function", "name": f"f{number}"} for number in range(count)]
        return {"input": "Hi", "tools": [{"type": "namespace", "name": name, "tools": tools}], "store": False}

    sides = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    most = with_namespace("n" * 256, round((MAX_TOOLS - 1) * scale)) | {
        "input": sides * round(MAX_MESSAGES // 2 * scale - 1) + sides[:1]
    }
    later = {"background": True, "max_output_tokens": 2}
    year = f"/admin/api/usage?format=csv&by=day,user&since={date.today() - timedelta(365)}"
    return {
        "embeddings": lambda: ("/v1/embeddings", {"input": ["A chunk."] * inputs}, 3, served, inputs * len(VECTOR)),
        "token-ids": lambda: ("/v1/embeddings", {"input": token_ids}, 128, served, 1),
        "prompts": lambda: ("/v1/completions", {"prompt": text(800_000 * scale)}, 128, served, 1),
        "emoji": lambda: ("/v1/completions", {"prompt": text(800_000 * scale, "🙂")}, 128, served, 1),
        "one-text": lambda: ("/v1/completions", {"prompt": text(30e6 * scale)}, 1, {400}, 1),
        "keys": lambda: ("/admin/api/keys", None, 1, served, 1_000_000 * scale),
        "continuations": lambda: (responses, continuing(), 600, served_or_refused, 1),
        "waiting-continuations": lambda: (responses, continuing(), 400, served_or_refused, 1),
        "namespace": lambda: (responses, with_namespace("n" * 300_000, 5000), 1, {400}, 1),
        "tools": lambda: (responses, {"input": "Hi", "tools": [{"type": "shell"}] * 490_000}, 1, {413}, 1),
        "messages": lambda: (chat, {"messages": sides * 200_000}, 1, {413}, 1),
        "most-allowed": lambda: (responses, most, 8, served, 1),
        "bodies": lambda: (chat, saying(2e6), 600, served_or_refused, 1),
        "full-redis": lambda: (chat, saying(3e6), 40, {200, 503}, 1),
        "background": lambda: (responses, {"input": "Hi", **later}, round(2000 * scale), served, 1),
        "refused-background": lambda: (responses, {"input": text(3e6 * scale), **later}, 20, {429}, 1),
        "export": lambda: (year, None, 1, served, 1_000_000 * scale),
    }[load]()


def main(port, load, scale, headers):
    def store(words):
        asked = {"input": words, "max_output_tokens": 2}
        return requests.post(f"http://127.0.0.1:{port}/v1/responses", json=asked, headers=json.loads(headers)).json()[
            "id"
        ]

    path, body, copies, statuses, least_bytes = requests_of(load, float(scale), store)
    data = body and json.dumps({"model": MODEL, **body}, separators=(",", ":"), ensure_ascii=False).encode()

    def fault(_):
        connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=100)
        try:
            connection.request("POST" if data else "GET", path, data, json.loads(headers))
            reply = connection.getresponse()
            size = len(start := reply.read(300))
            while piece := reply.read(2**20):
                size += len(piece)
            is_right = reply.status in statuses and size >= least_bytes and not reply.length
            return None if is_right else f"{reply.status} {start!r}"
        except (OSError, http.client.HTTPException) as error:
            return repr(error)
        finally:
            connection.close()

    print("ready", flush=True)
    sys.stdin.readline()
    began = time.monotonic()
    with ThreadPoolExecutor(min(copies, 600)) as pool:
        faults = list(filter(None, pool.map(fault, range(copies))))
    if faults:
        print(f"{load}: the first wrong answer was {faults[0]}", file=sys.stderr)
    print(len(faults), time.monotonic() - began, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
