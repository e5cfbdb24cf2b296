import os

import gevent
import pytest
from gevent import socket

from llm_server.backends.connection import Connection
from llm_server.backends.ticks import TickedReads

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class Stream:
    """A reply that has had its first tokens, so that the next ones are read at ticks."""

    def __init__(self, ticks):
        self.engine, self.ours = socket.socketpair()
        self.connection = Connection(self.ours, ticks)
        self.connection.send(b"")
        self.engine.sendall(HEAD)
        for _ in range(3):
            self.write(b"first")
            assert self.connection.read() == b"first"

    def write(self, data):
        self.engine.sendall(b"%x\r\n%b\r\n" % (len(data), data))

    def read_later(self):
        reading = gevent.spawn(self.read)
        gevent.sleep(0)
        return reading

    def read(self):
        try:
            return self.connection.read()
        except OSError as error:
            return error

    def close(self):
        self.connection.close()
        self.engine.close()


@pytest.fixture
def streams():
    ticks = TickedReads()
    opened = [Stream(ticks) for _ in range(40)]
    yield opened
    for stream in opened:
        stream.close()
    # Named one by one, since this process's other threads open files too.
    assert ticks._selector.get_map() is None, "the selector is still open"
    assert {stream.ours.fileno() for stream in opened} == {-1}


def test_each_stream_gets_its_own_tokens_tick_after_tick(streams):
    for turn in range(3):
        readings = [stream.read_later() for stream in streams]
        tokens = [b"%d.%d" % (turn, number) for number in range(len(streams))]
        for stream, token in zip(streams, tokens, strict=True):
            stream.write(token)
        assert [reading.get(timeout=10) for reading in readings] == tokens


def test_an_interrupted_reader_leaves_the_others_alone(streams):
    first, second = streams[0].read_later(), streams[1].read_later()
    first.kill(TimeoutError("silent"))
    streams[0].write(b"unread")
    streams[1].write(b"token")
    assert str(first.get()) == "silent"
    assert second.get(timeout=10) == b"token"


def test_an_engine_that_hangs_up_is_noticed(streams):
    reading = streams[0].read_later()
    streams[0].engine.close()
    assert isinstance(reading.get(timeout=10), ConnectionResetError)


def test_a_large_reply_arrives_whole_after_a_trickle(streams):
    stream, large = streams[0], os.urandom(2**22)
    writing = gevent.spawn(lambda: (stream.write(large), stream.write(b"")))
    assert b"".join(iter(stream.read, b"")) == large
    writing.get()
