"""HAProxy, as it is usually put before engines, and with rules written for these workloads."""

import os
import shutil
import subprocess

from bench.targets.base import LONG_QUEUE, LONG_WAIT_SECONDS, Target, Unavailable

CONFIG = """\
global
    maxconn {connections}
defaults
    mode http
    timeout connect 5s
    timeout client {wait}s
    timeout server {wait}s
    timeout queue {wait}s
    retries 3
    retry-on all-retryable-errors
    option redispatch 1
    option abortonclose
    option http-no-delay
    http-reuse always
    default-server on-marked-down shutdown-sessions
frontend clients
    bind 127.0.0.1:{port}
    default_backend engines
backend engines
    option httpchk GET /health
{rules}
    http-request set-priority-class int(-1) if {{ req.hdr(x-priority) -m found }}
{servers}
"""


class HAProxy(Target):
    name = "haproxy"
    title = "HAProxy"
    rules = ("balance leastconn",)
    most_requests = None  # on each engine, in place of its slots

    def install(self):
        banner = subprocess.run([self._program(), "-v"], capture_output=True, text=True, check=True).stdout
        return f"HAProxy {banner.split()[2].partition('-')[0]}"

    async def start(self, plan, processes):
        slots = self.most_requests or plan.slots
        servers = [f"server e{port} 127.0.0.1:{port} maxconn {slots} check" for port in plan.backend_ports]
        for port in plan.ports:
            config = processes.folder / f"haproxy-{port}.cfg"
            sections = {"rules": _indented(self.rules), "servers": _indented(servers)}
            config.write_text(CONFIG.format(connections=LONG_QUEUE // 4, wait=LONG_WAIT_SECONDS, port=port, **sections))
            processes.start(self._program(), "-db", "-f", config)
        return plan.ports

    def headers(self, caller):
        return super().headers(caller) | ({"X-Priority": "high"} if caller.priority else {})

    def _program(self):
        if program := shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin"):
            return program
        raise Unavailable("HAProxy is not installed. Get it with `sudo apt-get install haproxy`.")


class FairHAProxy(HAProxy):
    """Serves first the key that holds the fewest requests open."""

    name = "haproxy-fair"
    title = "HAProxy, by key"
    rules = (
        *HAProxy.rules,
        "stick-table type string len 64 size 10k expire 1m store conn_cur",
        "http-request track-sc0 req.hdr(authorization)",
        "http-request set-priority-class sc0_conn_cur",
    )


class HashingHAProxy(HAProxy):
    """Sends requests whose bodies start alike to the same engine."""

    name = "haproxy-hash"
    title = "HAProxy, by hash"
    rules = ("option http-buffer-request", "balance hash req.body,bytes(0,4096)", "hash-type consistent")


class StickyHAProxy(HAProxy):
    """Keeps each agent on one engine by a header, and divides the agents evenly."""

    name = "haproxy-session"
    title = "HAProxy, by session"
    rules = ("balance hash req.hdr(x-agent)", "hash-type map-based sdbm")
    most_requests = 12  # the best of 2, 4, 8, 12, 16 and no cap, for 48 agents in the simulator

    def headers(self, caller):
        return super().headers(caller) | {"X-Agent": str(caller.agent)}


def _indented(lines):
    return "\n".join(f"    {line}" for line in lines)
