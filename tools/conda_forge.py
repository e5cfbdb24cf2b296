"""Installs packages from conda-forge into a folder, with no conda program and without root.

python tools/conda_forge.py FOLDER SPEC...
"""

import asyncio
import os
import sys

import rattler


async def install(folder: str, *specs: str) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=folder, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    try:
        asyncio.run(install(*sys.argv[1:]))
    except Exception as error:  # rattler's errors have no base class of their own
        sys.exit(f"Cannot install {', '.join(sys.argv[2:])} from conda-forge: {error}")
    os._exit(0)  # rattler's threads can abort an interpreter that is shutting down
