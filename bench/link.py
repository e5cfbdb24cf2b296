"""A poor network between two ports on loopback: it can delay bytes, or lose them all.

python -m bench.link PORT TARGET_PORT ROUND_TRIP_SECONDS
"""

import contextlib
import queue
import socket
import sys
import threading
import time


class Link:
    def __init__(self, target, round_trip=0.0, port=0):
        self.target = target  # a port. Changing it affects new connections
        self.is_silent = False  # a connection that has lost bytes stays silent, and never closes
        self._delay = round_trip / 2
        self._listener = socket.create_server(("127.0.0.1", port))
        self._sockets = [self._listener]
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        _in_thread(self._accept)

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            try:
                far = socket.create_connection(("127.0.0.1", self.target))
            except OSError:
                near.close()
                continue
            self._sockets += near, far
            for source, sink in ((near, far), (far, near)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _in_thread(self._carry, source, sink)

    def _carry(self, source, sink):
        on_the_way, data = queue.SimpleQueue(), b"-"
        _in_thread(_deliver, on_the_way, sink)
        while data:
            try:
                data = source.recv(2**16)
            except OSError:
                data = b""
            if self.is_silent:
                return
            on_the_way.put((time.monotonic() + self._delay, data))

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


def _deliver(on_the_way, sink):
    while True:
        due, data = on_the_way.get()
        if (seconds := due - time.monotonic()) > 0:
            time.sleep(seconds)
        if not data:
            return sink.shutdown(socket.SHUT_WR)
        sink.sendall(data)


def _in_thread(work, *arguments):
    def run():
        with contextlib.suppress(OSError):
            work(*arguments)

    threading.Thread(target=run, daemon=True).start()


if __name__ == "__main__":
    Link(int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[1]))
    threading.Event().wait()
