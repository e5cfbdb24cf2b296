"""Text in a field that clients treat as opaque and send back, such as a signature. It is packed, not encrypted."""

import base64

_PREFIX = "llm-server.1."  # with the format's version


def seal(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode(errors="replace")).decode()


def unseal(sealed: str | None) -> str | None:
    """The text, or None for what another server made."""
    if not sealed or not sealed.startswith(_PREFIX):
        return None
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX)).decode()
    except ValueError:
        return None
