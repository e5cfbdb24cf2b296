"""One client that sends large requests, in a process of its own so that it cannot stall the streams being timed.

`python -m bench.heavy_client PORT LOAD SCALE HEADERS` builds its bodies, prints a line, and sends them when it reads
one. It prints how many did not get the right answer, and the seconds that it took.
"""

import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from bench.bulk import VECTOR
from bench.engine import MODEL

SENTENCE = "The quick brown fox jumps over the lazy dog. "


def text(size, start=""):
    return start + SENTENCE * (int(size) // len(SENTENCE))


def requests_of(load, scale):
    """The path, the body, how many copies of it go at once, and the status and least size of a right answer."""
    inputs = round(2048 * scale)
    token_ids = [list(range(10_000, 10_512))] * round(254 * scale)  # 780 KB
    return {
        "embeddings": lambda: ("/v1/embeddings", {"input": ["A chunk."] * inputs}, 3, 200, inputs * len(VECTOR)),
        "token-ids": lambda: ("/v1/embeddings", {"input": token_ids}, 128, 200, 1),
        "prompts": lambda: ("/v1/completions", {"prompt": text(800_000 * scale)}, 128, 200, 1),
        "emoji": lambda: ("/v1/completions", {"prompt": text(800_000 * scale, "🙂")}, 128, 200, 1),
        "one-text": lambda: ("/v1/completions", {"prompt": text(30e6 * scale)}, 1, 400, 1),
        "keys": lambda: ("/admin/api/keys", None, 1, 200, 1_000_000 * scale),
    }[load]()


def main(port, load, scale, headers):
    path, body, copies, status, least_bytes = requests_of(load, float(scale))
    data = body and json.dumps({"model": MODEL, **body}, separators=(",", ":"), ensure_ascii=False).encode()

    def is_answered(_):
        connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=100)
        try:
            connection.request("POST" if data else "GET", path, data, json.loads(headers))
            reply, size = connection.getresponse(), 0
            while piece := reply.read(2**20):
                size += len(piece)
            return reply.status == status and size >= least_bytes and not reply.length
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()

    print("ready", flush=True)
    sys.stdin.readline()
    began = time.monotonic()
    with ThreadPoolExecutor(copies) as pool:
        print(copies - sum(pool.map(is_answered, range(copies))), time.monotonic() - began, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
