import functools
import subprocess

import pytest

from tests.support.installs import REPOSITORY, program

COMMITS = {"0.1.0": "869a4c93428e3fe7cde4d55cd8435c7b8952a059", "0.2.0": "45edd4f737529b6e76a1e34332945b67698c55b1"}


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """`release(version)` is a folder with its files. A process that has it on PYTHONPATH runs that release."""

    def git(*words):
        return subprocess.run([program("git"), "-C", REPOSITORY, *words], capture_output=True)

    @functools.cache
    def unpack(version):
        if git("cat-file", "-e", COMMITS[version]).returncode:  # a shallow clone
            git("fetch", "--depth=1", "origin", COMMITS[version])
        archive = git("archive", COMMITS[version])
        assert archive.returncode == 0, "These tests need the project's history: run them in a full `git clone`."
        folder = tmp_path_factory.mktemp("released")
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        return folder

    return unpack


@pytest.fixture(scope="session")
def released(release):
    return release("0.1.0")
