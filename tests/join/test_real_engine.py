"""llama-server joins from a network that can only dial out: through HTTPS_PROXY, and the shipped site under a path."""

import contextlib
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.backends.test_real_options import CALLS, JINJA_WITH_TOOLS, NAMED, call_for
from tests.failures.test_real_engine import GREEDY, QUESTIONS, ask
from tests.support import batches
from tests.support.installs import gguf_model
from tests.support.joining import TOKEN, start_worker, wait_joined
from tests.support.nginx import NAME, shipped_site, start_nginx
from tests.support.real_engines import MODEL, llama_command
from tests.support.waiting import free_port, wait_until

pytestmark = [pytest.mark.large, pytest.mark.timeout(900)]

UNSHARE = ("unshare", "--net", "--map-root-user")


@pytest.fixture
def join_from_afar(rig, tmp_path):
    """Gives the stack, and the function that has a worker start an engine in a namespace of its own."""
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no network namespaces")
    tokens = [{"name": "lab", "token": TOKEN, "models": MODEL}]
    stack = rig.stack(join_tokens=tokens, allowed_hosts=[NAME], timeouts={"lease": 10, "outage": 120})
    (template := tmp_path / "tools.jinja").write_text(JINJA_WITH_TOOLS)
    with contextlib.ExitStack() as cleanup:
        sockets = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        site = shipped_site(tmp_path, stack.url, lambda port: f"unix:{sockets}/{port}")
        site = site.replace("location / {", "location /llm/ {").replace("http://llm_server;", "http://llm_server/;")
        cleanup.callback(start_nginx(tmp_path, site).kill)
        wait_until((sockets / "443").exists, "nginx")

        def start(name):
            port = free_port()
            options = ("-m", gguf_model(), "--alias", MODEL, "--jinja", "--chat-template-file", template)
            worker = start_worker(
                *(stack.folder, f"https://{NAME}/llm", f"127.0.0.1:{port}", name),
                *("--", *llama_command(port, 1, 1024, *options)),
                prefix=(*UNSHARE, sys.executable, "-m", "tests.join.firewalled", sockets / "443"),
                env={"REQUESTS_CA_BUNDLE": str(tmp_path / "fullchain.pem")},
            )
            cleanup.callback(worker.kill)
            wait_joined(stack, worker, f"lab/{name}")
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port))
            assert f"CONNECT {NAME}:443" in worker.log
            return worker

        yield stack, start


def test_it_serves_chats_tool_calls_and_a_batch_and_another_finishes_its_reply(join_from_afar):
    stack, start = join_from_afar
    first, client = start("first"), stack.openai()
    undisturbed = ask(stack.url, "chat", 60)
    assert undisturbed.text.startswith("1, 2,")
    assert call_for(SimpleNamespace(url=stack.url), NAMED) == CALLS[1]
    lines = [batches.chat_line(number, **QUESTIONS["chat"], **GREEDY, max_tokens=5) for number in range(4)]
    batch = batches.ended(client, batches.start(client, lines), 120)
    texts = [batches.text_in(line) for line in batches.lines_of(client, batch.output_file_id)]
    assert texts == ["1, 2,"] * 4

    def kill_once(heard):
        if len(heard.text) > 5 and first.popen.poll() is None:
            for process in psutil.Process(first.popen.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            first.kill()
            start("second")

    heard = ask(stack.url, "chat", 60, on_text=kill_once)
    assert heard.text == undisturbed.text
    assert heard.endings == ["finish"]
    wait_until(lambda: "backend=lab/second" in stack.fronts[0].log, "the log to name the second worker")
    stack.wait_idle()
