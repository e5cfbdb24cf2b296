"""Tells the site's own addresses from public ones by their spelling, with no lookup."""

import ipaddress

_LOCAL_SUFFIXES = (".localhost", ".local", ".internal", ".lan", ".home.arpa")


def is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        name = host.removesuffix(".")
        return "." not in name or name.endswith(_LOCAL_SUFFIXES)
