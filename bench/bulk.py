"""The simulated engine's answers to large requests. It parses none of them, so that it never stalls by itself."""

import json
import random

from bench.framing import STREAM_HEAD, chunk, response

DIMENSIONS = 4096
LONGEST_PROMPT_BYTES = 2 * 2**20
_NUMBERS = random.Random(0)
VECTOR = json.dumps([_NUMBERS.uniform(-0.05, 0.05) for _ in range(DIMENSIONS)], separators=(",", ":")).encode()
USAGE = b'"usage":{"prompt_tokens":1,"completion_tokens":1,"total_tokens":2}'


def embeddings(body):
    """The pieces of a reply with a full vector for each text, or a single number for each list of token ids."""
    lists = body.count(b"[") - 1
    count, vector = (lists, b"[0.5]") if lists else (len(json.loads(body)["input"]), VECTOR)
    yield b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n"
    for start in range(0, count, 8):
        entries = (b'{"index":%d,"embedding":%b}' % (index, vector) for index in range(start, min(count, start + 8)))
        yield chunk((b"," if start else b'{"object":"list","data":[') + b",".join(entries))
    yield chunk(b'],"model":"simulated",%b}' % USAGE) + chunk(b"")


def completion(body):
    if len(body) > LONGEST_PROMPT_BYTES:
        return response(b'{"error":{"message":"The prompt is too long.","code":400}}', b"400 Bad Request")
    reply = b'{"id":"1","model":"simulated","choices":[{"index":0,"text":"!","finish_reason":"length"}],%b}' % USAGE
    if b'"stream":true' not in body:
        return response(reply)
    return STREAM_HEAD + chunk(b"data: %b\n\ndata: [DONE]\n\n" % reply) + chunk(b"")
