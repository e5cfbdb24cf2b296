import subprocess

import pytest

from tests.support.installs import REPOSITORY, program

RELEASED_COMMIT = "869a4c93428e3fe7cde4d55cd8435c7b8952a059"  # 0.1.0


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with the files of the previous release. A process that has it on PYTHONPATH runs that release."""

    def git(*words):
        return subprocess.run([program("git"), "-C", REPOSITORY, *words], capture_output=True)

    if git("cat-file", "-e", RELEASED_COMMIT).returncode:  # a shallow clone
        git("fetch", "--depth=1", "origin", RELEASED_COMMIT)
    archive = git("archive", RELEASED_COMMIT)
    assert archive.returncode == 0, "These tests need the project's history: run them in a full `git clone`."
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
