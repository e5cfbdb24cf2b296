"""Checks and tidies single values. Each raises ValueError with the fix."""

import ipaddress
import re
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from llm_server.settings.placeholders import refuse_placeholder

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def backend_url(text: str) -> str:
    """The engine's base URL, without a trailing slash or /v1."""
    url = text if "://" in text else f"http://{text}"
    _refuse_placeholders_in(url)
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.fragment or re.search(r"[^!-~]", url):
        raise ValueError("write a URL such as http://gpu1:8000")
    credentials, at, host = parts.netloc.rpartition("@")
    path = parts.path.rstrip("/").removesuffix("/v1").rstrip("/")
    return f"{parts.scheme}://{credentials}{at}{host.lower()}{path}{'?' if parts.query else ''}{parts.query}"


def web_url(text: str) -> str:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w.~%/-]*)?", text, re.ASCII):
        raise ValueError("write a URL such as https://login.example.com")
    return text.rstrip("/")


def without_credentials(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url).partition("?")[0]


def _refuse_placeholders_in(url: str) -> None:
    address, _, query = url.partition("://")[2].partition("?")
    for part in address.rpartition("@")[0].split(":", 1):
        refuse_placeholder(unquote(part), "its user or password")
    for _, value in parse_qsl(query):
        refuse_placeholder(value, "a value in its query")


def redis_url(text: str) -> str:
    url = text if "://" in text else f"redis://{text}"
    _refuse_placeholders_in(url)
    scheme, _, rest = url.partition("://")
    if scheme in ("redis+sentinel", "rediss+sentinel"):
        if not re.fullmatch(r"([^/]*@)?[^/@,]+:\d+(,[^/@,]+:\d+)*/[^/?]+(/\d+)?/?(\?.*)?", rest):
            raise ValueError("write redis+sentinel://host1:26379,host2:26379/master-name")
        return url
    try:
        parts = urlsplit(url)
        usable = (
            parts.path if scheme == "unix" else scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
        )
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("write a URL such as redis://127.0.0.1:6379 (or rediss://, unix://, redis+sentinel://)")
    return url


def listen_address(text: str) -> str:
    address = text.removeprefix("http://").rstrip("/")
    match = re.fullmatch(r"(?:(\[[0-9a-fA-F:.]+\]|[A-Za-z0-9.-]+):)?([0-9]{1,5})", address)
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError("write an address and a port, such as 127.0.0.1:8400 or 0.0.0.0:8400")
    return f"{match[1] or '127.0.0.1'}:{int(match[2])}"


def network(text: str) -> str:
    try:
        parsed = ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise ValueError("write an IP address or a CIDR range, such as 10.0.0.0/8") from None
    if isinstance(parsed, ipaddress.IPv6Network) and (mapped := parsed.network_address.ipv4_mapped):
        return f"{mapped}/{parsed.prefixlen - 96}"
    return str(parsed)


def origin(text: str) -> str:
    if text != "*" and not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9+.-]*://[^/\s*]+/?", text):
        raise ValueError('write an origin such as https://chat.example.com, or "*" for any')
    return text.rstrip("/").lower()


def secret(text: str) -> str:
    refuse_placeholder(text)
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("use ASCII letters, digits and punctuation with no spaces, since it travels in a header")
    return text


def name(text: str) -> str:
    if not text or len(text) > 200 or not text.isprintable():
        raise ValueError("use 1 to 200 printable characters")
    return text


def folder(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("a path cannot hold a NUL character")
    return path


def day(value: Any, read: Callable[[Any], date]) -> date:
    try:
        return read(value)
    except ValueError:
        raise ValueError("write a date such as 2027-01-31") from None


def one_or_many(value: Any) -> Any:
    """A single value where a list is expected means a list of one."""
    return [value] if isinstance(value, str) else value


def name_mapping(value: Any) -> Any:
    """A list of names maps each to itself."""
    names = one_or_many(value)
    if not isinstance(names, list | tuple):
        return value
    if not all(isinstance(each, str) for each in names):
        raise ValueError("write a list of names, or `our-name: the-engine's-name` lines with no dash before them")
    return {each: each for each in names}


def alias(value: Any) -> Any:
    return {"model": value} if isinstance(value, str) else value


def request_defaults(fields: dict[str, Any]) -> dict[str, Any]:
    if taken := fields.keys() & {"model", "messages", "prompt", "input", "stream", "stream_options", "user"}:
        raise ValueError(f"{min(taken)} is for each request to say; remove it")
    return fields
