"""Prometheus's own checker."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.installs import cache_folder


def promtool():
    """The one on PATH, else Debian's, unpacked into the cache: installing its package would start a server."""
    cached = cache_folder() / "promtool"
    if found := shutil.which("promtool") or shutil.which(cached):
        return found
    for package in ("promtool", "prometheus") if shutil.which("apt-get") else ():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["apt-get", "download", package], cwd=folder, capture_output=True)
            for archive in Path(folder).glob("*.deb"):
                subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
                cached.parent.mkdir(parents=True, exist_ok=True)
                return shutil.move(Path(folder, "usr/bin/promtool"), cached)
    pytest.fail("This test needs promtool on PATH. It comes with Prometheus: `brew install prometheus`, for example.")
