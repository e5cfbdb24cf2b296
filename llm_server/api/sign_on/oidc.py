"""The OIDC code flow with PKCE, through Authlib. Only a front that uses it imports this module."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.flask_client import FlaskIntegration, FlaskOAuth2App
from authlib.oidc.core import CodeIDToken
from joserfc.errors import JoseError
from joserfc.jwk import OctKey
from requests import HTTPError, RequestException

from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Oidc

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
EMAIL_CLAIMS = ("email", "email_verified", "xms_edov")


class Flow(NamedTuple):
    """What ties the provider's answer to the browser that asked. That browser keeps it, in a cookie."""

    state: str
    nonce: str
    code_verifier: str


class _IdToken(CodeIDToken):  # type: ignore[misc]
    """Passes over two claims that we do not use, and that AD FS may spell otherwise than the standard."""

    def validate_amr(self) -> None: ...

    def validate_auth_time(self) -> None: ...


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
            self._metadata()
            begun = self._client.create_authorization_url(self._redirect_uri)
            return begun["url"], Flow(*(begun[name] for name in Flow._fields))
        return None

    def claims(self, code: str, nonce: str, code_verifier: str, is_enough: Callable[[Json], bool]) -> Json | None:
        """Checks the ID token's signature, issuer, audience, expiry and nonce, and adds what userinfo says.

        Userinfo may refuse us only if the ID token `is_enough`.
        """
        with _logging_failures():
            metadata = self._metadata()
            token = self._client.fetch_access_token(self._redirect_uri, code=code, code_verifier=code_verifier)
            if not (claims := dict(self._client.parse_id_token(token, nonce, claims_cls=_IdToken) or {})):
                raise ValueError("it sent no ID token")
            if "userinfo_endpoint" not in metadata or "access_token_issuer" in metadata:  # AD FS's tells nothing
                return claims
            try:
                return _merged(claims, dict(self._client.userinfo(token={**token, "userinfo": claims})))
            except HTTPError as error:
                if error.response is None or error.response.status_code not in (401, 403) or not is_enough(claims):
                    raise
                return claims
        return None

    def describe(self, wants_groups: bool) -> str:
        """For `check --probe`. Raises whatever would stop every sign-in."""
        metadata = self._metadata()
        self._client.create_authorization_url(self._redirect_uri)
        if not self._client.fetch_jwk_set().get("keys"):
            raise ValueError("it publishes no key to check its ID tokens with; give it a signing key")
        may_lack_groups = wants_groups and "groups" in set(metadata.get("scopes_supported", ())) - {
            *self.settings.scopes
        }
        advice = "; it may send groups only if `scopes` has groups" if may_lack_groups else ""
        return f"register {self._redirect_uri} with it{advice}"

    def _metadata(self) -> Json:
        """Reads it once, and sets the client up as it asks."""
        metadata: Json = self._client.load_server_metadata()
        if secret := self.settings.client_secret:
            methods = metadata.get("token_endpoint_auth_methods_supported") or ()
            if "client_secret_post" in methods and "client_secret_basic" not in methods:
                self._client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
            if metadata.get("id_token_signing_alg_values_supported") == ["HS256"]:  # Authentik without a signing key
                metadata["jwks"] = {"keys": [OctKey.import_key(secret).as_dict()]}
        return metadata


def _merged(claims: Json, userinfo: Json) -> Json:
    """The ID token's claims win. A mark that an email is verified counts only beside that same email."""
    if claims.get("email") != userinfo.get("email"):
        without_the_email = userinfo if "email" in claims else claims
        for name in EMAIL_CLAIMS:
            without_the_email.pop(name, None)
    return userinfo | claims


@contextlib.contextmanager
def _logging_failures() -> Iterator[None]:
    try:
        yield
    except (AuthlibBaseError, JoseError, RequestException, RuntimeError, ValueError, KeyError, TypeError) as error:
        log.warning("A sign-in through sign_on.oidc failed: %s: %r", type(error).__name__, str(error)[:500])
