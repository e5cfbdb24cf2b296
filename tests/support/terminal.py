"""Commands that the product prints for its user to paste."""

import os
import subprocess

from tests.support.installs import program


def paste(command):
    """Runs it in a shell that has curl, and gives all that it printed."""
    env = os.environ | {"PATH": os.environ["PATH"] + os.pathsep + os.path.dirname(program("curl"))}
    return subprocess.run(
        command, shell=True, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
