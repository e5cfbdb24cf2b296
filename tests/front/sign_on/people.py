"""A real OIDC provider on loopback, and a person's browser without the browser."""

import requests

from tests.support.installs import python_env
from tests.support.processes import Process
from tests.support.waiting import free_port, wait_until

OWN_PAGE = {"X-Requested-With": "llm-server"}


class Provider:
    def __init__(self, folder):
        # It needs an older Authlib than the proxy does.
        python = python_env("oidc-provider", "oidc-provider-mock==0.3.4", "authlib==1.6.12") / "bin/python"
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [python, "-m", "oidc_provider_mock", "--port", port, "--require-nonce", "true"]
        self.process = Process(command, folder / "provider.log", {"AUTHLIB_INSECURE_TRANSPORT": "1"})
        wait_until(lambda: requests.get(f"{self.url}/jwks", timeout=5).ok, "the provider to start", 60)

    def enrol(self, subject, groups=("students",), **claims):
        known = {"name": subject.title(), "email": f"{subject}@uni.example", "email_verified": True}
        body = known | {"realm": {"roles": list(groups)}} | claims
        requests.put(f"{self.url}/users/{subject}", json=body, timeout=30).raise_for_status()


class Person(requests.Session):
    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def call(self, method, path, body=None, headers=OWN_PAGE, front=0, **options):
        url = f"{self.stack.fronts[front].url}/{path}"
        return self.request(method, url, json=body, headers=headers, timeout=30, **options)

    def ask_provider(self, **form):
        """Returns the address to which the provider sends the browser back."""
        at_provider = self.call("GET", "account/sign-in", allow_redirects=False).headers["Location"]
        return self.post(at_provider, form, allow_redirects=False, timeout=30).headers["Location"]

    def come_back(self, url):
        """Returns the problem that the page is told to show, if any."""
        return self.get(url, timeout=30).url.partition("?problem=")[2] or None

    def sign_in(self, subject):
        return self.come_back(self.ask_provider(sub=subject))

    def me(self, **options):
        return self.call("GET", "account/api/me", **options)

    def ask_for_key(self, label="laptop", **options):
        return self.call("POST", "account/api/keys", {"label": label}, **options)

    def new_key(self, label="laptop"):
        return self.ask_for_key(label).json()["key"]
