"""Reads and checks single values: addresses, URLs, secrets and commands."""

import ipaddress
import itertools
import os
import re
import shlex
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from llm_server.protocol.money import DECIMALS

_LOCAL_SUFFIXES = (".localhost", ".local", ".internal", ".lan", ".home.arpa")

# A real secret may begin with $ or %, so a bare name counts only if it reads like a variable's.
_NAME = r"(?:[A-Z_][A-Z0-9_]*|[a-z]+(?:_[a-z]+)+\d?|(?i:[a-z_]*(?:key|secret|token|pass|password))\d?)"
_FORMS = (
    rf"\$\$?{_NAME}",  # shells
    r"\$[A-Z_][A-Z0-9_]{2,}(?:[-.:/]?\$[A-Z_][A-Z0-9_]*|[-.:/][a-z]+)+",  # the same, joined to more
    rf"\$*\{{{_NAME}(?::?[-?=].*)?\}}?",  # compose, systemd, str.format
    r"\$\([\w./<-]+\)|`[\w./-]+`",  # Kubernetes, make
    r"\$?\{\{.+\}\}|\{[$%].+\}|#\{[\w.]+\}#?|%\(\w+\)s",  # Jinja, Helm, GitHub Actions, Caddy
    rf"%{_NAME}%|@{_NAME}@|__{_NAME}__|\[{_NAME}\]",  # Windows, autoconf, sed
    r"<[A-Za-z_.-]+\d?>|\.\.\.|<%.+%>",  # a manual's <your-key> and sk-..., ERB
    r"(?:os\.environ|os\.getenv|process\.env)\W.+|ENV\[.+\]",  # LiteLLM, code
    rf"\$\{{?(?i:env)[:.]\w+\}}?|(?i:env)[:./]{_NAME}",  # PowerShell, llama-swap
    r"YOUR(?:_[A-Z]+)*_(?:KEY|SECRET|TOKEN|PASSWORD)(?:_HERE)?",
)
_PLACEHOLDER = re.compile(rf"""["']?(?:[a-z]+[-_]){{0,2}}(?:{"|".join(_FORMS)})["']?""")  # as in sk-$KEY

ADVICE = "To read an environment variable, write ${NAME}, and set it to the secret itself"

_OPERATOR = re.compile(r"&&?|\|\|?|;|[0-9&]?>.*|<")
_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")
_HOME = re.compile(rf"^({_ASSIGNMENT.pattern}|)~(?=/)")
_VARIABLE = re.compile(r"\$([A-Z_][A-Z0-9_]*)")
_NAMED_SECRET = re.compile(r"(?<!\S)([\w-]*(?:key|secret|password))[ =](\S+)", re.IGNORECASE)
_OWN_HEADERS = ("content-length", "content-type", "transfer-encoding", "connection", "accept-encoding")
# What is quoted or escaped is matched only to be stepped over.
_COMMENT = re.compile(r"""('[^']*'|"(?:\\.|[^"\\])*"|\\\S)|(?<!\S)#.*""")
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh", "fish", "ssh", "su")

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def money(amount: float) -> float:
    if round(amount, DECIMALS) != amount:
        raise ValueError(f"have at most {DECIMALS} decimals; a price is for a million tokens")
    return amount


def is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        name = host.removesuffix(".")
        return "." not in name or name.endswith(_LOCAL_SUFFIXES)


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def short_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", text, re.ASCII):
        raise ValueError("write up to 64 letters, digits, dots, dashes and underscores")
    return text


def refuse_placeholder(secret: str, what: str = "this") -> None:
    if _PLACEHOLDER.fullmatch(secret):
        raise ValueError(f"{what} is a placeholder that nothing has filled in, which anyone could guess. {ADVICE}")


def program_of(words: Sequence[str]) -> str:
    """The program that a command runs, past any variables that are set for it."""
    rest = [word for word in words[1:] if not _ASSIGNMENT.match(word)]
    is_plain = words[0] == "env" and rest and not rest[0].startswith("-")
    return rest[0] if is_plain and not any(word.startswith("PATH=") for word in words) else words[0]


def command(given: Any) -> Any:
    """Its words, from a list or from text as one would paste it into a terminal."""
    words = _split(given) if isinstance(given, str) else given
    if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
        raise ValueError("write a command, or a list of its words")
    if not words or not words[0] or any("\0" in word for word in words):
        raise ValueError("write a program and its arguments, such as llama-server -m model.gguf --port 9001")
    before_any_shell = " ".join(itertools.takewhile(lambda word: os.path.basename(word) not in _SHELLS, words))
    if found := _VARIABLE.search(before_any_shell):  # `--api-key $KEY` would make that text the key
        raise ValueError(f"it is run with no shell, so {found[0]} stays as it is; write ${{{found[1]}}}, or use sh -c")
    for name, value in _NAMED_SECRET.findall(before_any_shell):
        refuse_placeholder(value, f"the value of {name}")
    words = [_HOME.sub(lambda found: found[1] + os.path.expanduser("~"), word) for word in words]
    return ["env", *words] if _ASSIGNMENT.match(words[0]) else words


def _split(text: str) -> list[str]:
    lines = (line.rstrip().removesuffix("\\") for line in _COMMENT.sub(r"\1", text).splitlines())
    try:
        words = shlex.split(" ".join(lines))
    except ValueError:
        raise ValueError("a quotation mark is not closed") from None
    if operator := next(filter(_OPERATOR.fullmatch, words), None):
        raise ValueError(f"it is run with no shell, so {operator!r} means nothing; use a script, or a list of words")
    # YAML joins the lines of a plain value, which leaves each line's backslash in front of a space.
    return [word.removeprefix(" ") for word in words]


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


def headers(given: dict[str, str]) -> dict[str, str]:
    for header, value in given.items():
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,100}", header):
            raise ValueError("a header's name may have 1 to 100 letters, digits, dashes and underscores")
        if header.lower() in _OWN_HEADERS:
            raise ValueError(f"the proxy writes {header} itself; remove it")
        if not re.fullmatch(r"[ -~]{1,8192}", value) or value != value.strip():
            raise ValueError(f"{header} may have 1 to 8192 ASCII characters on one line, with no space at either end")
        refuse_placeholder(value.split()[-1], header)
    return given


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
