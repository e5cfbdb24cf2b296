"""A real nginx that keeps all of its files in one folder."""

import grp
import os

from tests.support.installs import program
from tests.support.processes import Process


def start_nginx(folder, servers):
    """`servers` is what goes into its `http` block."""
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    basics = f"daemon off; master_process off; error_log stderr warn; pid {folder}/pid; events {{}}"
    if os.geteuid() == 0:  # conda-forge's build would look for the group `nobody`, which Debian lacks
        basics += f" user root {grp.getgrgid(0).gr_name};"
    (folder / "nginx.conf").write_text(f"{basics} http {{ access_log off; {temporary}\n{servers}}}")
    return Process([program("nginx"), "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf"], folder / "log")
