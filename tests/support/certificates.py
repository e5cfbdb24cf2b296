"""Certificates for servers on loopback."""

import subprocess

from tests.support.installs import program


def certificate(folder, name):
    """A self-signed certificate for 127.0.0.1, and its key."""
    paths = folder / f"{name}.crt", folder / f"{name}.key"
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", paths[0], "-keyout", paths[1]]
    subprocess.run([program("openssl"), *command.split(), *files], check=True, capture_output=True)
    return paths
