"""The environment of an engine's `start` and `stop`: the daemon's own, less the proxy's secrets."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import parse_qsl

from llm_server.settings.model import Backend, Settings, key_digest

_OWN_NAME = re.compile("_?LLM_SERVER_(?!ENGINE_)")  # the bundled engine's are for an engine
_GENERATED_KEY = re.compile(r"sk-llm-[0-9a-f]{48}|admin-[\w-]{43}")  # these are in no setting
SHORTEST_PIECE = 5  # a shorter value, such as a device's number, may be in a secret by chance


def engine_environment(variables: Mapping[str, str], settings: Settings, own: Backend) -> dict[str, str]:
    """It goes by values, so it also finds a secret's copy under a name that the config never reads."""
    urls = [url for url in (settings.redis_url, settings.records_url) if url]
    urls += [backend.backend_url for backend in settings.cluster if backend.id != own.id]
    logins = [login for url in urls for login in re.findall("://([^/]+@)", url)]
    queries = [value for url in urls for name, value in parse_qsl(url.partition("?")[2]) if not name.startswith("ssl_")]
    passwords = [login.removesuffix("@").split(":", 1)[-1] for login in logins]
    secrets = [*filter(None, _keys(settings, own)), *passwords, *queries]
    whole = {*secrets, settings.redis_url, settings.records_url}
    marks = [*logins, *(f"?{url.partition('?')[2]}" for url in urls if "?" in url)]  # however the URL was spelled

    def is_secret(value: str) -> bool:
        return value != own.api_key and bool(
            value in whole
            or any(mark in value for mark in marks)
            or (len(value) >= SHORTEST_PIECE and any(value in secret for secret in secrets))
            or key_digest(value) in settings.keys_by_digest
            or _GENERATED_KEY.fullmatch(value)
        )

    return {name: value for name, value in variables.items() if not (_OWN_NAME.match(name) or is_secret(value.strip()))}


def _keys(settings: Settings, own: Backend) -> Iterator[str | None]:
    yield from settings.service_keys.values()
    yield from (key.key for key in settings.keys)
    yield from (backend.api_key for backend in settings.cluster if backend.id != own.id)
    if settings.sign_on and settings.sign_on.oidc:
        yield settings.sign_on.oidc.client_secret
