"""Puts the chat page's libraries into the package, from their makers' releases on npm, as pyproject.toml pins them.

Every build and install runs it as a hook. `python tools/npm_packages.py` does the same by hand.
"""

import base64
import fnmatch
import hashlib
import io
import os
import shutil
import sys
import tarfile
import tomllib
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "llm_server/pages/static/vendor"


def install(name, version, integrity, files):
    folder = FOLDER / name
    stamp, wanted = folder / "pinned.txt", f"{version} {integrity} {' '.join(files)}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    registry = os.environ.get("NPM_CONFIG_REGISTRY", "https://registry.npmjs.org").rstrip("/")
    with urllib.request.urlopen(f"{registry}/{name}/-/{name}-{version}.tgz", timeout=20) as response:
        data = response.read()
    if f"sha512-{base64.b64encode(hashlib.sha512(data).digest()).decode()}" != integrity:
        raise ValueError(f"{name} {version} from {registry} is not the release that pyproject.toml pins.")
    shutil.rmtree(folder, ignore_errors=True)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        for member in archive:
            path = member.name.removeprefix("package/")
            if any(fnmatch.fnmatch(path, pattern) for pattern in files):
                target = folder / path.removeprefix("dist/")  # version control and builds skip any folder of that name
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(archive.extractfile(member).read())
    stamp.write_text(wanted)


def install_all():
    """A site that reaches only PyPI still gets its proxy. Its chat page then shows replies as plain text."""
    for name, pin in tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["npm-packages"].items():
        try:
            install(name, **pin)
        except OSError as error:
            print(f"Could not get {name} for the chat page: {error}. Set NPM_CONFIG_REGISTRY.", file=sys.stderr)


def get_build_hook():
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class Hook(BuildHookInterface):
        def initialize(self, version, build_data):
            install_all()

    return Hook


if __name__ == "__main__":
    install_all()
