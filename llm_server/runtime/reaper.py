"""Stops process groups when their parent asks for it, or dies."""

import contextlib
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

POLLS_PER_SECOND = 20
STOP_COMMAND_SECONDS = 30

# Reads the latest list of process groups from a pipe, which closes however the parent ends, even by SIGKILL.
# The stop command arrives as arguments, so the shell never reads it as code.
_SCRIPT = """
polls=$1 stop_polls=$2 status=0
shift 2
while read -r line; do groups=$line; done
send() {
    alive=
    for group in $groups; do kill -s $1 -- -$group 2>/dev/null && alive="$alive $group"; done
    groups=$alive
}
if [ $# -gt 0 ]; then
    (exec "$@") >/dev/null 2>&1 &
    while kill -s 0 $! 2>/dev/null && [ $((stop_polls -= 1)) -gt 0 ]; do sleep 0.05; done
    [ $stop_polls -gt 0 ] || kill -s KILL $!
    wait $!
    status=$?
fi
for signal in TERM KILL; do
    send $signal
    left=$polls
    while [ -n "$groups" ] && [ $((left -= 1)) -gt 0 ]; do sleep 0.05; send 0; done
done
exit $status
"""

# Runs a command without the reaper's locks, which a helper that it detaches would keep. sh can close only 0 to 9.
_WITHOUT_LOCKS = (
    sys.executable,
    "-Ic",
    "import os, sys; os.closerange(3, int(sys.argv[1])); os.execvp(sys.argv[2], sys.argv[2:])",
)


class Reaper:
    """A small process that outlives this one. It runs `stop_command`, sends SIGTERM, and after `grace` SIGKILL."""

    def __init__(
        self,
        grace: float,
        held_files: Sequence[int] = (),
        stop_command: Sequence[str] = (),
        folder: Path | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """`held_files` (locks) stay open until the last group is gone."""
        polls = (str(int(seconds * POLLS_PER_SECOND)) for seconds in (grace, STOP_COMMAND_SECONDS))
        if stop_command and held_files:
            stop_command = (*_WITHOUT_LOCKS, str(max(held_files) + 1), *stop_command)
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "reaper", *polls, *stop_command],
            stdin=subprocess.PIPE,
            start_new_session=True,
            pass_fds=held_files,
            bufsize=0,
            cwd=folder,
            env=environment,
        )

    def watch(self, groups: Iterable[int]) -> None:
        """Replaces the list of process groups."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(" ".join(map(str, groups)).encode() + b"\n")

    def reap(self) -> int:
        """Stops the groups, and waits until they are gone. Returns the stop command's exit status."""
        self._process.communicate()
        return self._process.returncode
