"""A program for a backend's `start`: an engine that takes time to load and to exit, and keeps a journal of its life.

It replies as the scripted backend does. A prompt that is a number sets the seconds per token.
"""

import argparse
import contextlib
import os
import signal
import sys
import threading
import time

from tests.failures.stories import Engine


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("journal")
    parser.add_argument("--port", type=int)
    parser.add_argument("--model")
    parser.add_argument("--owner", default="vllm")
    parser.add_argument("--load", type=float, default=0)
    parser.add_argument("--exit", type=float, default=0)
    parser.add_argument("--sleep-mode", action="store_true")
    parser.add_argument("--router", type=float, help="as llama.cpp's router, whose model takes this long to load")
    parser.add_argument("--pool", type=int, help="as llama.cpp, whose four slots share this many tokens")
    parser.add_argument("--stories", type=float, help="tell stories, at this many seconds a token")
    options = parser.parse_args()

    def note(event):
        with open(options.journal, "a") as journal:
            journal.write(f"{time.time()} {options.name} {event} {os.getpid()}\n")

    def leave(*_):
        backend.stop()
        time.sleep(options.exit)  # its port is closed, and it still holds its memory
        note("exit")
        os._exit(0)

    def reply(call):
        note("request-while-asleep" if asleep.is_set() else "request")
        with contextlib.suppress(OSError):
            print("prompt:", call.text, flush=True)
        if options.stories is not None:
            return backend.tell(call)
        pace = 0
        with contextlib.suppress(ValueError, TypeError):
            pace = float(call.text)
        return call.count(pace)

    def switch(event, action):
        def route(call):
            action()
            note(event)
            call.json(b"")

        return route

    def tokenize(call):
        if call in backend.gets:  # the proxy's look at which routes it has
            return call.json({"detail": "Not Found"}, 404)
        note("tokenize")
        return call.json({"tokens": [1], "count": 1})

    asleep, backend = threading.Event(), Engine(pace=options.stories, models=[options.model or options.name])
    backend.listing[0]["owned_by"] = options.owner
    backend.port, backend.script = options.port, reply
    backend.routes["/tokenize"] = tokenize
    if options.sleep_mode:
        backend.routes["/is_sleeping"] = lambda call: call.json({"is_sleeping": asleep.is_set()})
        backend.routes["/health_generate?timeout_s=1"] = lambda call: call.json({}, 503 if asleep.is_set() else 200)
        backend.routes["/sleep?level=1"] = switch("sleep", asleep.set)
        backend.routes["/wake_up"] = switch("wake", asleep.clear)
    if options.pool:
        props = {"default_generation_settings": {"n_ctx": options.pool}, "total_slots": 4}
        backend.routes["/props"] = lambda call: call.json(props)
    if options.router:
        status = {"value": "unloaded"}
        backend.listing[0] |= {"owned_by": "llamacpp", "status": status}
        backend.routes["/props"] = lambda call: call.json({"role": "router", "max_instances": 1})
        backend.routes["/models/load"] = lambda call: (
            time.sleep(options.router),
            status.update(value="loaded"),
            call.json({}),
        )
    signal.signal(signal.SIGTERM, leave)
    note("start")
    try:
        print(f"loading {options.name}", file=sys.stderr, flush=True)
        time.sleep(options.load)
        backend.start()
    except OSError:  # its output has no reader, if the daemon was killed meanwhile
        note("exit")
        raise
    while True:
        time.sleep(0.05)


if __name__ == "__main__":
    main()
