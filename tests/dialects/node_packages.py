"""Node, and npm packages in the tests' cache."""

import os
import shutil
from pathlib import Path

from tests.support.installs import _cached, _run, conda_env


def path_with_node() -> str:
    """A value for PATH under which `node` and `npm` run."""
    if shutil.which("node") and shutil.which("npm"):
        return os.environ["PATH"]
    return f"{conda_env('nodejs', 'nodejs>=22') / 'bin'}{os.pathsep}{os.environ['PATH']}"


def node_modules(name: str, *packages: str) -> Path:
    def install(folder: Path) -> None:
        options = ("--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier")
        _run("env", f"PATH={path_with_node()}", "npm", "install", "--prefix", folder, *options, *packages)

    return _cached(f"node/{name}", packages, install) / "node_modules"
