"""The settings of docs/clients.md, for tests that run a real client by them."""

import re
import shlex

from tests.support.installs import REPOSITORY
from tests.support.waiting import free_port


def documented(heading, stack, key):
    """The first block of settings under a heading, pointed at this stack."""
    section = (REPOSITORY / "docs/clients.md").read_text("utf-8").partition(f"\n## {heading}\n")[2]
    block = re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]
    return block.replace("http://127.0.0.1:8400", stack.url).replace("YOUR_KEY", key)


def exported(block):
    return {name: shlex.split(value)[0] for name, value in re.findall(r"^export (\w+)=(.+)", block, re.MULTILINE)}


def loopback_only():
    """An environment in which whatever a client might send past loopback goes to a closed port instead."""
    nowhere = f"http://127.0.0.1:{free_port()}"
    settings = {"NO_PROXY": "127.0.0.1", **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), nowhere)}
    return settings | {name.lower(): value for name, value in settings.items()}
