"""A reply of many megabytes passes an entry at a time, and arrives as the engine sent it."""

import base64
import json
import struct

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_server.backends.slices import embed_in_slices
from llm_server.backends.translating.native import embedding_reply
from llm_server.protocol.errors import MalformedOutput
from llm_server.workers.whole_replies import relay_embeddings

USAGE = {"prompt_tokens": 5, "total_tokens": 5}


def entries(count, dimensions=4096):
    return [{"index": index, "embedding": [index + 0.001953125] * dimensions} for index in range(count)]


def relayed(data, size=65536):
    sent = []
    pieces = (data[start : start + size] for start in range(0, len(data), size))
    rest, _ = relay_embeddings(pieces, {}, "ours", sent.append)
    return json.loads(b"".join(sent) + rest)


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_a_large_reply_arrives_whole_and_once(stack, backend, encoding):
    backend.script = lambda call: call.json({"data": entries(250), "model": "theirs", "usage": USAGE})
    reply = stack.post("/v1/embeddings", {"input": ["x"] * 250, "encoding_format": encoding}).json()
    if encoding == "base64":
        for entry in reply["data"]:
            entry["embedding"] = list(struct.unpack("<4096f", base64.b64decode(entry["embedding"])))
    assert reply == {"data": entries(250), "model": "m", "usage": USAGE}
    assert len(backend.calls) == 1


@pytest.mark.parametrize("count", [3, 150])
def test_bare_vectors_come_in_the_inputs_order(stack, backend, count):
    first, second, *others = entries(count)
    backend.script = lambda call: call.json({"data": [second, first, *others], "usage": USAGE})
    reply = stack.post("/worker_get_embeddings", {"input": ["x"] * count}).json()
    assert reply == {"embedding": [entry["embedding"] for entry in entries(count)], "token_num": 5}


def test_a_reply_that_breaks_early_is_asked_for_again(stack, backend):
    whole = json.dumps({"data": entries(50)}).encode()
    backend.script = lambda call: call.json(whole) if len(backend.calls) > 1 else call.write(whole[:-100])
    assert stack.post("/v1/embeddings", {"input": "x"}).json()["data"] == entries(50)


def test_a_reply_that_breaks_late_is_not_taken_for_whole(stack, backend):
    backend.script = lambda call: call.write(json.dumps({"data": entries(200)}).encode()[:-100])
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        stack.post("/v1/embeddings", {"input": "x"})


@settings(max_examples=12)
@given(
    st.integers(500, 200_000), st.sampled_from([None, 1]), st.permutations(["data", "usage", "model"]), st.booleans()
)
def test_any_layout_cut_anywhere(size, indent, order, is_nested):
    data = [entry | {"sparse": [{"index": 1}]} if is_nested else entry for entry in entries(25)]
    fields = {"data": data, "usage": USAGE, "model": "ours"}
    assert relayed(json.dumps({key: fields[key] for key in order}, indent=indent).encode(), size) == fields


@pytest.mark.parametrize("cut", [1, 2, 3, 1000])
def test_a_reply_without_its_end_is_malformed(cut):
    with pytest.raises(MalformedOutput):
        relayed(json.dumps({"data": entries(25)}).encode()[:-cut])


def test_an_engine_with_a_protocol_of_its_own_is_asked_in_slices():
    def embed(body):
        return embedding_reply([[float(text)] for text in body["input"]], len(body["input"]), 2)

    reply = json.loads(b"".join(embed_in_slices(embed, {"input": [str(number) for number in range(130)]})))
    assert [(entry["index"], entry["embedding"]) for entry in reply["data"]] == [(n, [n]) for n in range(130)]
    assert reply["usage"]["prompt_tokens"] == 6
