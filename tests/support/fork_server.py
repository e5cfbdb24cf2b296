"""Starts fronts, daemons and workers by forking a process that has imported them, which saves a second of CPU each.

The tests speak to it in lines of JSON, on its standard input and output. It ends when they close the pipe.
"""

import functools
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time

ROLES = ("web", "daemon", "join")


class ForkedProcess:
    """As much of `subprocess.Popen` as the tests use, for `llm-server WORDS` in a session of its own."""

    def __init__(self, words, log_path, env):
        self.args, self.returncode = words, None
        self.pid = _server().ask(words=words, log=str(log_path), env=env, cwd=os.getcwd())

    def poll(self):
        if self.returncode is None:
            self.returncode = _server().ask(pid=self.pid)
        return self.returncode

    def wait(self, timeout=None):
        started = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() > started + timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _Client:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, "-m", __name__], cwd=_repository(), text=True, **pipes)
        self._lock = threading.Lock()

    def ask(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())


def _repository():
    return os.path.abspath(os.path.join(__file__, "../../.."))


_server = functools.cache(_Client)


def _serve():
    """Returns only in a child, with the command that it is to run."""
    fork, waitpid, close = os.fork, os.waitpid, os.close  # gevent's own would start an event loop here
    _import_as_the_roles_do()
    exit_codes = {}
    for request in map(json.loads, sys.stdin):
        if "pid" in request:
            pid = request["pid"]
            if pid not in exit_codes and (ended := waitpid(pid, os.WNOHANG))[0]:
                exit_codes[pid] = os.waitstatus_to_exitcode(ended[1])
            answer = exit_codes.get(pid)
        elif (answer := fork()) == 0:
            _become(request, close)
            return request["words"]
        else:
            exit_codes.pop(answer, None)
            while os.getsid(answer) != answer:  # a test may signal its group at once
                os.sched_yield()
        print(json.dumps(answer), flush=True)
    sys.exit()


def _import_as_the_roles_do():
    from gevent import monkey

    import llm_server.cli.roles

    monkey.patch_all()

    import gunicorn.app.base  # noqa: F401

    import llm_server.app
    import llm_server.cli.join
    import llm_server.join.worker
    import llm_server.server.gunicorn_worker
    import llm_server.workers.daemon  # noqa: F401

    gc.freeze()


def _become(request, close):
    os.setsid()
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    nothing, log = os.open(os.devnull, os.O_RDONLY), os.open(request["log"], os.O_WRONLY | os.O_APPEND)
    for source, target in ((nothing, 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    close(nothing)
    close(log)


if __name__ == "__main__":
    sys.argv[1:] = _serve()

    from llm_server.cli import main

    main(prog_name="llm-server")
