"""The shipped site in a real nginx. Only its ports and its certificate are changed."""

import http.client
import json
import socket
import ssl
import threading

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.nginx import NAME, shipped_site, start_nginx
from tests.support.scripted import counting
from tests.support.waiting import free_port, wait_until

pytestmark = pytest.mark.large

SETTINGS = {
    "trusted_proxies": ["127.0.0.1"],
    "allowed_hosts": [NAME],
    "limits": {"requests_per_minute": 3, "sockets_per_ip": 1, "body_mb": 4},
}
QUESTION = {"messages": [{"role": "user", "content": "hi"}]}


class Site:
    """Each client connects from a loopback address of its own."""

    def __init__(self, folder, front_url):
        self.ports = {"80": free_port(), "443": free_port()}
        self.host = f"{NAME}:{self.ports['443']}"
        site = shipped_site(folder, front_url, lambda port: f"127.0.0.1:{self.ports[port]}")
        self.tls = ssl.create_default_context(cafile=folder / "fullchain.pem")
        self.process = start_nginx(folder, site)

    def socket(self, source, port="443"):
        return socket.create_connection(("127.0.0.1", self.ports[port]), 20, (source, 0))

    def post(self, source, body, headers=None):
        connection = http.client.HTTPConnection(self.host)
        connection.sock = self.tls.wrap_socket(self.socket(source), server_hostname=NAME)
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Connection": "close", **(headers or {})})
        return connection.getresponse()

    def websocket(self, source, origin=None):
        url, origin = f"wss://{self.host}/api/v1/stream", origin or f"https://{self.host}"
        return connect(url, sock=self.socket(source), ssl=self.tls, origin=origin, proxy=None)


@pytest.fixture
def site(stack, tmp_path):
    site = Site(tmp_path, stack.url)
    try:
        wait_until(lambda: site.process.popen.poll() is not None or not site.socket("127.0.0.1").close(), "nginx")
        assert site.process.popen.poll() is None, site.process.log
        yield site
    finally:
        site.process.kill()
    assert "temporary file" not in site.process.log


@pytest.fixture
def second_token(backend):
    """Replies stop after their first token until this is set."""
    event = threading.Event()
    backend.script = lambda call: call.count(before_token=lambda number: number == 1 and call.wait(event))
    return event


def frames_until_end(websocket):
    frames = [json.loads(websocket.recv(20))]
    while frames[-1]["event"] != "stream_end":
        frames.append(json.loads(websocket.recv(20)))
    return frames


def test_a_token_arrives_while_the_rest_is_still_to_be_made(site, second_token):
    response = site.post("127.0.0.2", QUESTION | {"stream": True})
    assert any(b'" 0"' in line for line in iter(response.readline, b""))
    second_token.set()
    rest = response.read()
    assert b'" 2"' in rest and rest.endswith(b"data: [DONE]\n\n")


def test_a_websocket_streams_for_a_page_of_the_site(site, second_token):
    with site.websocket("127.0.0.3") as websocket:
        websocket.send(json.dumps(QUESTION | {"max_new_tokens": 4}))
        first = json.loads(websocket.recv(20))
        second_token.set()
        *texts, end = first, *frames_until_end(websocket)
    assert "".join(frame["text"] for frame in texts) == counting(4)
    assert "error" not in end


def test_a_page_of_another_site_gets_no_websocket(site):
    with pytest.raises(InvalidStatus, match="403"):
        site.websocket("127.0.0.4", origin="https://other.example.org")


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_on_nginx_frees_the_slot(site, backend, second_token, stream):
    body = json.dumps(QUESTION | {"stream": stream})
    with site.tls.wrap_socket(site.socket("127.0.0.5"), server_hostname=NAME) as connection:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {site.host}\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: backend.open_calls, "the backend to be called")
    wait_until(lambda: not backend.open_calls, "the backend to be hung up on")


def test_limits_follow_the_real_address_whatever_the_client_claims(site, stack):
    def status(source, claimed):
        with site.post(source, QUESTION | {"stream": True}, {"X-Forwarded-For": claimed}) as response:
            response.read()
            return response.status

    assert [status("127.0.0.6", f"192.0.2.{number}") for number in range(4)] == [200, 200, 200, 429]
    assert status("127.0.0.7", "127.0.0.6") == 200
    with site.websocket("127.0.0.6") as websocket:
        websocket.send(json.dumps(QUESTION))
        assert "requests_per_minute" in frames_until_end(websocket)[-1]["error"]
    assert "ip:127.0.0.7" in stack.logs and "192.0.2." not in stack.logs


def test_websockets_are_counted_by_the_real_address(site):
    with site.websocket("127.0.0.8"), site.websocket("127.0.0.9"), pytest.raises(InvalidStatus, match="429"):
        site.websocket("127.0.0.8")


def test_the_size_of_a_request_is_for_the_proxy_to_judge(site, backend):
    def post(megabytes):
        source = f"127.0.1.{megabytes}"  # a refusal counts towards its address's rate
        return site.post(source, {"messages": [{"role": "user", "content": "x" * megabytes * 2**20}]})

    assert post(3).status == 200
    assert len(backend.calls[0].text) == 3 * 2**20
    for megabytes in (5, 20, 40):  # the front answers while nginx is still sending
        refused = post(megabytes)
        assert (refused.status, json.load(refused)["error"]["code"]) == (413, "too_large")


def test_plain_http_is_sent_to_https(site):
    connection = http.client.HTTPConnection(NAME)
    connection.sock = site.socket("127.0.0.11", "80")
    connection.request("GET", "/v1/models")
    response = connection.getresponse()
    assert (response.status, response.headers["Location"]) == (308, f"https://{NAME}/v1/models")
