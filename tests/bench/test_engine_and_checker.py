"""The simulated engine must show a proxy's faults, and the reply checker must catch them."""

import asyncio
import json
import signal
from dataclasses import replace

import pytest

from bench.client import Connection, Reply, fetch
from bench.engines import simulated_engines
from bench.load import until, user_message
from bench.replies import fault_of
from bench.text import expected_text

PATH = "/v1/chat/completions"
MESSAGES = [user_message("Hello")]
TEXT = expected_text(MESSAGES, 5)


def with_engine(scenario, slots=2):
    async def run():
        async with simulated_engines(1, slots) as engines:
            return await scenario(engines)

    return asyncio.run(run())


async def chat(engines, **fields):
    return await fetch(engines.ports[0], PATH, {"messages": MESSAGES, "max_tokens": 5} | fields)


def text_of(reply):
    return json.loads(reply.body)["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def stream():
    """Its pieces are the role, five tokens, the finish and the end marker."""
    return with_engine(lambda engines: chat(engines, stream=True))


def test_a_whole_stream_passes(stream):
    assert fault_of(stream, True, TEXT) is None
    assert stream.tokens == 5


@pytest.mark.parametrize(
    ("order", "fault"),
    [
        ([0, 1, 2, 4, 5, 6, 7], "wrong text"),
        ([0, 1, 2, 2, 3, 4, 5, 6, 7], "wrong text"),
        ([0, 2, 1, 3, 4, 5, 6, 7], "wrong text"),
        ([0, 1, 2, 3, 4, 5, 7], "wrong finish reason"),
        ([0, 1, 2, 3, 4, 5, 6, 6, 7], "wrong finish reason"),
        ([0, 1, 2, 3, 4, 5, 6], "no end marker"),
        ([0, 1, 2, 7, 3, 4, 5, 6, 7], "malformed reply"),
    ],
)
def test_lost_repeated_and_reordered_events_are_caught(stream, order, fault):
    assert fault_of(replace(stream, pieces=[stream.pieces[index] for index in order]), True, TEXT) == fault


def test_errors_and_broken_connections_are_caught(stream):
    with_error = [*stream.pieces[:-1], b'data: {"error": "gone"}\n\n', stream.pieces[-1]]
    assert fault_of(replace(stream, pieces=with_error), True, TEXT) == "error in the reply: gone"
    assert fault_of(replace(stream, complete=False), True, TEXT) == "the connection broke mid-reply"
    assert fault_of(replace(stream, status=429), True, TEXT).startswith("status 429")


def test_a_changed_prompt_changes_the_text():
    changed = [user_message("Hellp")]
    reply = with_engine(lambda engines: chat(engines, messages=changed))
    assert fault_of(reply, False, expected_text(changed, 5)) is None
    assert fault_of(reply, False, TEXT) == "wrong text"


@pytest.mark.parametrize("asked_to_continue", [True, False])
def test_a_reply_continues_only_when_asked_to(asked_to_continue):
    messages = [*MESSAGES, {"role": "assistant", "content": TEXT[:8]}]
    fields = {"messages": messages, "max_tokens": 3, "continue_final_message": asked_to_continue}
    reply = with_engine(lambda engines: chat(engines, **fields))
    assert (TEXT[:8] + text_of(reply) == TEXT) == asked_to_continue


def test_requests_beyond_the_slots_are_counted_and_wait_for_a_hang_up():
    async def scenario(engines):
        async def opened(count):
            async def reached():
                return await engines.total("open") == count

            await until(reached, 10, f"{count} open requests")
            return (await engines.control())[0]

        await engines.control(held=True)
        leaver = await Connection.open(engines.ports[0])
        left = asyncio.create_task(leaver.exchange(PATH, {"messages": MESSAGES}))
        await opened(1)
        stayer = asyncio.create_task(chat(engines))
        counts = await opened(2)
        assert (counts.started, counts.last_hang_up) == (1, 0)
        leaver.close()
        counts = await opened(1)
        assert (counts.started, counts.peak_open) == (2, 2)
        assert counts.last_hang_up > 0
        await engines.control(held=False)
        assert fault_of(await left, False) == "no response"
        assert text_of(await stayer) == TEXT

    with_engine(scenario, slots=1)


async def stream_under_way(engines):
    await engines.control(held=True)
    connection = await Connection.open(engines.ports[0])
    reply = asyncio.create_task(connection.exchange(PATH, {"messages": MESSAGES, "stream": True}))

    async def has_begun():
        return connection.reply and connection.reply.tokens

    await until(has_begun, 10, "the first token")
    return connection, reply


def test_a_dead_core_fails_its_streams_with_a_500():
    async def scenario(engines):
        _, reply = await stream_under_way(engines)
        engines.process.send_signal(signal.SIGUSR1)
        assert "'code': 500" in fault_of(await reply, True)

    with_engine(scenario)


def test_sigterm_closes_the_port_and_leaves_a_stream_hanging():
    async def scenario(engines):
        async def is_refused():
            try:
                (await Connection.open(engines.ports[0])).close()
            except ConnectionError:
                return True

        connection, reply = await stream_under_way(engines)
        engines.process.terminate()
        await until(is_refused, 10, "the port to close")
        assert not reply.done()
        connection.close()

    with_engine(scenario)


def test_the_cache_hits_on_a_repeated_prompt_until_it_is_evicted():
    async def scenario(engines):
        await engines.control(cache_blocks=4)
        replies = [await chat(engines, messages=[user_message(letter * 1030)]) for letter in "aaba"]
        return [json.loads(reply.body)["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]

    assert with_engine(scenario) == [0, 256, 0, 0]


@pytest.mark.parametrize(
    "framed",
    [b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n4\r\nb\r\nc\r\n0\r\n\r\n", b"Content-Length: 5\r\n\r\nab\r\nc"],
)
def test_framing_does_not_depend_on_how_bytes_are_split(framed):
    message = b"HTTP/1.1 200 OK\r\n" + framed
    for size in range(1, len(message) + 1):
        connection = Connection()
        for _ in range(2):
            connection.reply = Reply(sent_at=0)
            for start in range(0, len(message), size):
                assert not connection.reply.complete
                connection.data_received(message[start : start + size])
            assert (connection.reply.body, connection.reply.complete) == (b"ab\r\nc", True)
