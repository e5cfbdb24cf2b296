"""Reading replies, and a client that can hang up at any moment."""

import json
import socket
from urllib.parse import urlsplit


def events(response):
    """The data of each SSE event: parsed JSON, or the text "[DONE]"."""
    for line in response.iter_lines(chunk_size=None):
        if line.startswith(b"data: "):
            yield "[DONE]" if line == b"data: [DONE]" else json.loads(line[6:])


def text_of(chunks):
    choices = [choice for chunk in chunks if chunk != "[DONE]" for choice in chunk.get("choices", ())]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)


def content_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def send_raw(url, path, body, headers=None):
    """Sends a POST and returns its open socket."""
    parts, data = urlsplit(url), json.dumps(body).encode()
    lines = {"Host": parts.netloc, "Content-Length": len(data), **(headers or {})}
    head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in lines.items()) + "\r\n"
    connection = socket.create_connection((parts.hostname, parts.port), timeout=30)
    connection.sendall(head.encode() + data)
    return connection


def read_until(connection, marker):
    received = b""
    while marker not in received:
        piece = connection.recv(65536)
        assert piece, f"the connection closed before {marker!r}; got {received[-500:]!r}"
        received += piece
    return received
