"""A real nginx that keeps all of its files in one folder."""

import grp
import os
import re
import subprocess

from tests.support.installs import REPOSITORY, program
from tests.support.processes import Process

NAME = "llm.example.org"


def shipped_site(folder, front_url, address_for):
    """deploy/nginx.conf with a new certificate, fullchain.pem. `address_for` says where to listen instead of a port."""
    certify = "req -x509 -newkey rsa:2048 -nodes -days 1 -keyout privkey.pem -out fullchain.pem"
    names = ["-subj", f"/CN={NAME}", "-addext", f"subjectAltName=DNS:{NAME}"]
    subprocess.run([program("openssl"), *certify.split(), *names], cwd=folder, check=True, capture_output=True)
    site = (REPOSITORY / "deploy/nginx.conf").read_text()
    site = re.sub(r"listen \[::\].*", "", site).replace(f"/etc/letsencrypt/live/{NAME}", str(folder))
    site = re.sub(r"listen (\d+)", lambda match: f"listen {address_for(match[1])}", site)
    return site.replace("127.0.0.1:8400", front_url.removeprefix("http://"))


def start_nginx(folder, servers):
    """`servers` is what goes into its `http` block."""
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    basics = f"daemon off; master_process off; error_log stderr warn; pid {folder}/pid; events {{}}"
    if os.geteuid() == 0:  # conda-forge's build would look for the group `nobody`, which Debian lacks
        basics += f" user root {grp.getgrgid(0).gr_name};"
    (folder / "nginx.conf").write_text(f"{basics} http {{ access_log off; {temporary}\n{servers}}}")
    return Process([program("nginx"), "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf"], folder / "log")
