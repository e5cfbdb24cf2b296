"""The OIDC code flow with PKCE, through Authlib. Only a front that uses it imports this module."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.flask_client import FlaskIntegration, FlaskOAuth2App
from joserfc.errors import JoseError
from requests import RequestException

from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Oidc

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10


class Flow(NamedTuple):
    """What ties the provider's answer to the browser that asked. That browser keeps it, in a cookie."""

    state: str
    nonce: str
    code_verifier: str


class Provider:
    """It reads the provider's metadata and keys at first use. Where it fails, a method logs why and returns None."""

    def __init__(self, settings: Oidc) -> None:
        self.settings = settings
        self._redirect_uri = f"{settings.public_url}/account/callback"
        self._client = FlaskOAuth2App(
            FlaskIntegration("oidc"),
            client_id=settings.client_id,
            client_secret=settings.client_secret,
            server_metadata_url=f"{settings.issuer}/.well-known/openid-configuration",
            client_kwargs={
                "scope": " ".join(dict.fromkeys(("openid", *settings.scopes))),
                "code_challenge_method": "S256",
                "default_timeout": TIMEOUT_SECONDS,
            },
        )

    def begin(self) -> tuple[str, Flow] | None:
        """Where to send the browser."""
        with _logging_failures():
            begun = self._client.create_authorization_url(self._redirect_uri)
            return begun["url"], Flow(*(begun[name] for name in Flow._fields))
        return None

    def claims(self, code: str, nonce: str, code_verifier: str) -> Json | None:
        """Checks the ID token's signature, issuer, audience, expiry and nonce, and adds what userinfo says."""
        with _logging_failures():
            token = self._client.fetch_access_token(self._redirect_uri, code=code, code_verifier=code_verifier)
            if not (claims := self._client.parse_id_token(token, nonce)):
                raise ValueError("it sent no ID token")
            if "userinfo_endpoint" not in self._client.load_server_metadata():
                return dict(claims)
            userinfo = dict(self._client.userinfo(token={**token, "userinfo": claims}))
            if "email" in claims and claims["email"] != userinfo.get("email"):
                userinfo.pop("email_verified", None)  # it speaks of another address
            return userinfo | dict(claims)
        return None


@contextlib.contextmanager
def _logging_failures() -> Iterator[None]:
    try:
        yield
    except (AuthlibBaseError, JoseError, RequestException, RuntimeError, ValueError, KeyError, TypeError) as error:
        log.warning("A sign-in through sign_on.oidc failed: %s: %r", type(error).__name__, str(error)[:500])
