"""The providers that universities have, as their documentation describes them."""

import base64
import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from joserfc import jwt
from joserfc.jwk import OctKey, RSAKey

from tests.front.sign_on.people import Person
from tests.records.helpers import run
from tests.support.waiting import wait_until

SECRET = "a-secret-that-is-long-enough-to-sign-with"
EMAIL = "ada@staff.example"


class Habits(NamedTuple):
    claims: dict
    userinfo: dict | int = {}  # noqa: RUF012
    metadata: dict = {}  # noqa: RUF012


class StandIn(BaseHTTPRequestHandler):
    """Signs everyone in at once. Each first part of a path is an issuer."""

    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        name, _, route = url.path[1:].partition("/")
        issuer, query = f"http://127.0.0.1:{server.server_port}/{name}", dict(parse_qsl(url.query))
        habits = server.habits
        is_symmetric = habits.metadata.get("id_token_signing_alg_values_supported") == ["HS256"]
        if route == ".well-known/openid-configuration":
            routes = {f"{each}_endpoint": f"{issuer}/{each}" for each in ("authorization", "token", "userinfo")}
            self.answer({"issuer": f"{issuer}/", "jwks_uri": f"{issuer}/keys", **routes, **habits.metadata})
        elif route == "keys":
            self.answer({} if is_symmetric else {"keys": [server.key.as_dict(private=False)]})
        elif route == "authorization":
            back = urlencode({"code": query["nonce"], "state": query["state"]})
            self.answer({}, 302, Location=f"{query['redirect_uri']}?{back}")
        elif route == "userinfo":
            self.answer(
                *(({}, habits.userinfo) if isinstance(habits.userinfo, int) else [{"sub": name} | habits.userinfo])
            )
        else:
            form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
            in_header = self.headers["Authorization"] == "Basic " + base64.b64encode(f"llm:{SECRET}".encode()).decode()
            wants_form = "token_endpoint_auth_methods_supported" in habits.metadata
            if not (form.get("client_secret") == SECRET if wants_form else in_header):
                self.answer({"error": "invalid_client"}, 401)
                return
            now = int(time.time())
            claims = {
                "iss": f"{issuer}/",
                "sub": name,
                "aud": "llm",
                "iat": now,
                "exp": now + 60,
                "nonce": form["code"],
            }
            algorithm, key = ("HS256", OctKey.import_key(SECRET)) if is_symmetric else ("RS256", server.key)
            signed = jwt.encode({"alg": algorithm}, claims | habits.claims, key)
            self.answer({"access_token": "opaque", "token_type": "Bearer", "id_token": signed})

    do_POST = do_GET

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def provider():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.key = RSAKey.generate_key(2048)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def sign_in(stack, provider):
    """Returns the problem that the page shows, if any. The proxy reads an issuer's metadata once."""

    def attempt(name, habits, **oidc):
        provider.habits, issuer = habits, f"http://127.0.0.1:{provider.server_port}/{name}"
        oidc |= {"issuer": f"{issuer}/", "client_id": "llm", "client_secret": SECRET, "public_url": stack.url}
        stack.save(sign_on={"oidc": oidc, "allow": ["students", "email:*@staff.example"]})

        def leads_there():
            return issuer in Person(stack).call("GET", "account/sign-in", allow_redirects=False).headers.get(
                "Location", ""
            )

        wait_until(leads_there, "the reload")
        return Person(stack).come_back(f"{stack.url}/account/sign-in")

    return attempt


@pytest.mark.parametrize(
    ("habits", "problem"),
    [
        (Habits({"groups": ["/students"]}), None),
        (Habits({"groups": ["/alumni/students"]}), "not_allowed"),
        (Habits({"email": EMAIL, "xms_edov": True}), None),
        (Habits({"email": EMAIL, "xms_edov": False}), "not_allowed"),
        (Habits({"email": EMAIL, "xms_edov": True, "email_verified": False}), "not_allowed"),
        (Habits({"email_verified": True}, {"email": EMAIL, "email_verified": False}), "not_allowed"),
        (Habits({"email": EMAIL}, {"email": "other@x.example", "email_verified": True}), "not_allowed"),
        (Habits({"groups": "students", "email": "x@y.example"}, 401), None),
        (Habits({"email": EMAIL, "email_verified": True}, 401), "provider"),  # its groups would be lost
        (Habits({"groups": "students", "email": "x@y.example"}, 500), "provider"),
    ],
)
def test_claims_are_read_as_each_provider_means_them(sign_in, habits, problem):
    assert sign_in("any", habits) == problem


def test_ad_fs_is_known_by_its_metadata(sign_in):
    metadata = {"access_token_issuer": "http://adfs", "token_endpoint_auth_methods_supported": ["client_secret_post"]}
    habits = Habits({"upn": EMAIL, "amr": "pwd"}, 401, metadata)
    assert sign_in("adfs", habits, trust_email=True, groups_claim="group") is None


def test_authentik_needs_trust_email_and_no_signing_key(stack, sign_in):
    habits = Habits({"email": EMAIL, "email_verified": False}, {}, {"id_token_signing_alg_values_supported": ["HS256"]})
    assert sign_in("stock", habits) == "not_allowed"
    assert "sign_on.oidc.trust_email" in stack.logs
    assert sign_in("trusted", habits, trust_email=True) is None


def test_a_probe_tries_the_provider_and_needs_authlib(stack, sign_in, provider, monkeypatch):
    sign_in("any", Habits({}))
    assert f"register {stack.url}/account/callback" in run(stack.path, "check", "--probe").stdout
    provider.habits = Habits({}, {}, {"issuer": "https://login.example/{tenantid}"})
    assert "{tenantid}" in run(stack.path, "check", "--probe", succeeds=False).stdout
    monkeypatch.setitem(sys.modules, "authlib", None)
    assert "pip install '.[oidc]'" in run(stack.path, "check", "--probe", succeeds=False).stdout
