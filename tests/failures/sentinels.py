"""A Redis master, its replica and a sentinel, in the place of a stack's one Redis."""

import redis

from llm_server.cli.private_redis import find_server
from tests.support.processes import Process, RedisServer
from tests.support.waiting import free_port, wait_until

NAME = "queue"


def start_sentinel(folder, port, lines, program=None):
    path = folder / f"sentinel-{port}.conf"
    path.write_text("\n".join(["bind 127.0.0.1", f"dir {folder}", *lines, ""]))
    return Process([program or find_server(), path, "--sentinel"], folder / f"sentinel-{port}.log")


class SentinelGroup:
    """With `down_after_ms` left as it is, only `fail_over()` moves the master."""

    def __init__(self, folder, program=None, down_after_ms=600_000):
        self.servers = [RedisServer(folder, "--repl-diskless-sync-delay", 0, program=program) for _ in range(2)]
        self.master, self.replica = self.servers
        self.replica.client.replicaof("127.0.0.1", self.master.port)
        port = free_port()
        lines = [
            f"port {port}",
            f"sentinel monitor {NAME} 127.0.0.1 {self.master.port} 1",
            f"sentinel down-after-milliseconds {NAME} {down_after_ms}",
            f"sentinel failover-timeout {NAME} 5000",
            f"sentinel known-replica {NAME} 127.0.0.1 {self.replica.port}",
        ]
        self.sentinel = start_sentinel(folder, port, lines, program)
        self._asker = redis.Redis.from_url(f"redis://127.0.0.1:{port}?protocol=2")
        wait_until(lambda: self._ask("DEBUG", "info-period", 500, "tilt-period", 1000), "the sentinel to start")
        self.url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{port}/{NAME}"  # the first one is dead

    @property
    def client(self):
        return self.master.client

    def _ask(self, *words):
        try:
            return self._asker.execute_command("SENTINEL", *words)
        except redis.RedisError:
            return None

    def wait_for_replica(self):
        wait_until(lambda: self.replica.client.info("replication").get("master_link_status") == "up", "the replica", 40)

    def fail_over(self):
        """The old master stays up, and takes writes until it is demoted."""
        self.wait_for_replica()
        wait_until(lambda: self._ask("FAILOVER", NAME), "the sentinel to begin a failover", 40)
        self.wait_for_promotion()

    def wait_for_promotion(self):
        address = [b"127.0.0.1", b"%d" % self.replica.port]
        wait_until(lambda: self._ask("GET-MASTER-ADDR-BY-NAME", NAME) == address, "the replica's promotion", 60)
        self.master, self.replica = self.replica, self.master

    def kill(self):
        for process in (self.sentinel, *self.servers):
            process.kill()
