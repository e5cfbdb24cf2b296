"""SSE framing, relaying and assembling: the pure parts of a reply's path."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_server.protocol import sse
from llm_server.protocol.assemble import Assembler
from llm_server.protocol.errors import MalformedOutput
from llm_server.workers.relay import Relay

TRICKY_TEXT = ['"id":"up"', '"error"', "[DONE]", '"finish_reason":"stop"', "}\n\ndata: {", "한é🙂", "\u2028\u0085"]
TEXTS = st.lists(st.text(max_size=6) | st.sampled_from(TRICKY_TEXT), min_size=1, max_size=6)


def pieces_of(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


def read(pieces):
    reader = sse.EventReader()
    return b"".join(map(reader.feed, pieces))


@given(
    TEXTS, st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from([" ", ""]), st.booleans(), st.lists(st.integers(0))
)
def test_text_survives_any_framing_and_any_split(texts, newline, space, with_comments, cuts):
    chunks = [{"id": "up", "model": "x", "choices": [{"delta": {"content": text}}]} for text in texts]
    lines = [json.dumps(chunk, ensure_ascii=False, separators=(",", ":" + space)) for chunk in chunks]
    comment = f":{newline}{newline}id: 7{newline}" * with_comments
    data = "".join(f"{comment}data:{space}{line}{newline}{newline}" for line in [*lines, "[DONE]"]).encode()
    reader, relay = sse.EventReader(), Relay("ours", "alias", 1)
    relayed = b"".join(relay.feed(reader.feed(piece)) for piece in pieces_of(data, cuts))
    assert list(sse.chunks(relayed)) == [{**chunk, "id": "ours", "model": "alias"} for chunk in chunks]
    assert (relay.is_whole, relay.events, relay.usage_chunk) == (True, len(texts), None)


@given(
    st.lists(st.sampled_from([b"data: {", b"}", b"\n", b"\n\n", b"\r", b":", b"event: error", b" ", b"x"])), st.data()
)
def test_even_rubbish_reads_the_same_however_it_is_split(parts, draw):
    data = b"".join(parts)
    by_byte = read([data[index : index + 1] for index in range(len(data))])
    assert read([data]) == by_byte == read(pieces_of(data, draw.draw(st.lists(st.integers(0)))))


def test_an_endless_event_is_cut_off():
    with pytest.raises(MalformedOutput, match="longer than 16 MB"):
        read([b"data: ", *[b"x" * 2**20] * 17])


@pytest.mark.parametrize(
    "data",
    [
        b'data: {"error":{"message":"boom","code":400}}\n\n',
        b'data: {"object":"error","message":"boom","code":400}\n\n',
        b'error: {"message":"boom","code":400}\n\n',
        b'event: error\ndata: {"message":"boom","code":400}\n\n',
    ],
)
def test_each_engines_form_of_error_is_seen(data):
    relay = Relay("ours", "m", 1)
    relay.feed(b'data: {"id":"a","model":"b","choices":[]}\n\n')
    assert relay.feed(read([data + sse.DONE])) == b""
    assert (relay.error.status, relay.error.message, relay.is_whole) == (400, "boom", False)


def test_assembling_keeps_interleaved_tool_calls_reasoning_and_choices_apart():
    def call(index, **function):
        return {"tool_calls": [{"index": index, "id": f"c{index}", "type": "function", "function": function}]}

    deltas = [
        {"role": "assistant", "content": None},
        {"reasoning_content": "hm"},
        {"role": "assistant", "reasoning_content": "m"},
        call(0, name="add", arguments='{"a"'),
        call(1, name="sub", arguments="{"),
        call(0, arguments=":1}"),
        call(1, arguments="}"),
    ]
    assembler = Assembler("chat")
    for word in ("x", "y"):
        assembler.add({"choices": [{"index": 1, "delta": {"content": word}, "logprobs": {"content": [word]}}]})
    for delta in deltas:
        assembler.add({"id": "r", "choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
    assembler.add({"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}], "timings": {"n": 1}})
    reply = assembler.reply()
    first, second = reply["choices"]
    assert (reply["object"], reply["timings"], first["finish_reason"]) == ("chat.completion", {"n": 1}, "tool_calls")
    assert first["message"] == {
        "role": "assistant",
        "content": None,
        "refusal": None,
        "reasoning_content": "hmm",
        "tool_calls": [
            {"id": "c0", "type": "function", "function": {"name": "add", "arguments": '{"a":1}'}},
            {"id": "c1", "type": "function", "function": {"name": "sub", "arguments": "{}"}},
        ],
    }
    assert (second["message"]["content"], second["logprobs"]) == ("xy", {"content": ["x", "y"]})


def test_assembling_copes_with_a_reused_index_and_a_repeated_name():
    assembler = Assembler("chat")
    for call_id, name, arguments in [("a", "f", "{"), ("a", "f", "}"), ("b", "f", "["), ("", None, "]")]:
        call = {"index": 0, "id": call_id, "function": {"name": name, "arguments": arguments}}
        assembler.add({"choices": [{"delta": {"tool_calls": [call]}}]})
    assert assembler.reply()["choices"][0]["message"]["tool_calls"] == [
        {"id": "a", "function": {"name": "f", "arguments": "{}"}},
        {"id": "b", "function": {"name": "f", "arguments": "[]"}},
    ]


def test_assembling_tool_calls_takes_no_more_work_as_they_grow():
    class Index(int):
        comparisons, __hash__ = 0, int.__hash__

        def __eq__(self, other):
            Index.comparisons += 1
            return int(self) == int(other)

    assembler = Assembler("chat")
    assembler.add({"choices": [{"delta": {"tool_calls": [{"index": Index(number)} for number in range(300)]}}]})
    assert len(assembler.reply()["choices"][0]["message"]["tool_calls"]) == 300 > Index.comparisons
    with pytest.raises(MalformedOutput, match="name is over 1,000 characters"):
        assembler.add({"choices": [{"delta": {"tool_calls": [{"function": {"name": each}} for each in "ab" * 600]}}]})


def test_every_choice_must_finish():
    relay = Relay("ours", "m", 2)
    for index, is_whole in [(0, False), (0, False), (1, True)]:
        relay.feed(sse.event({"choices": [{"index": index, "id": None, "finish_reason": "stop"}]}))
        assert relay.is_whole == is_whole


@pytest.mark.parametrize("is_one_piece", [False, True])
@pytest.mark.parametrize(
    ("fields", "has_reasoned", "is_only_text", "calls_tool"),
    [
        ("content content", False, True, False),
        ("reasoning_content reasoning_content content content", True, True, False),
        ("content content reasoning", False, False, False),
        ("reasoning reasoning tool_calls tool_calls", True, False, True),
        ("content content tool_calls content", False, False, True),
        ("content content refusal", False, False, False),
    ],
)
def test_the_stages_of_a_reply_are_noticed(fields, has_reasoned, is_only_text, calls_tool, is_one_piece):
    blank = {"content": "", "reasoning_content": None, "tool_calls": []}
    deltas = [blank | {field: [{"index": 0}] if field == "tool_calls" else '"refusal":"x'} for field in fields.split()]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in ({"role": "assistant"}, *deltas)]
    choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
    events, relay = [sse.event({"id": "a", "model": "b", "choices": [each]}) for each in choices], Relay("ours", "m", 1)
    relayed = b"".join(map(relay.feed, [b"".join(events)] if is_one_piece else events))
    assert list(sse.chunks(relayed)) == [{"id": "ours", "model": "m", "choices": [each]} for each in choices]
    assert (relay.has_reasoned, relay.is_only_text, relay.calls_tool) == (has_reasoned, is_only_text, calls_tool)
    assert (relay.has_finished, relay.tokens) == (True, len(deltas))
