"""A client for the streaming websocket."""

import json

from websockets.sync.client import connect


def open_socket(stack, front=0, **options):
    url = stack.fronts[front].url.replace("http", "ws") + "/api/v1/stream"
    return connect(url, proxy=None, **options)


def receive(socket):
    return json.loads(socket.recv(30))


def read_reply(socket):
    """Every frame up to and with `stream_end`."""
    frames = [receive(socket)]
    while frames[-1]["event"] != "stream_end":
        frames.append(receive(socket))
    return frames


def ask(socket, **request):
    socket.send(json.dumps(request))
    return read_reply(socket)


def text_in(frames):
    return "".join(frame["text"] for frame in frames if frame["event"] == "text_stream")
