"""Waiting on conditions, and finding ports."""

import os
import socket
import time


def wait_until(condition, what="the condition", timeout=20):
    """Returns the first true value. An OSError counts as not yet."""
    deadline, last = time.monotonic() + timeout, None
    while time.monotonic() < deadline:
        try:
            if last := condition():
                return last
        except OSError as error:
            last = error
        time.sleep(0.02)
    raise AssertionError(f"gave up waiting for {what} after {timeout} s (last: {last!r})")


def free_port():
    """Below the range that outgoing connections use, so that nothing takes it before its server starts."""
    while True:
        port = 10000 + int.from_bytes(os.urandom(2)) % 22000
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
