"""Recognises text that stands for a secret which nothing has filled in."""

import re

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


def refuse_placeholder(secret: str, what: str = "this") -> None:
    if _PLACEHOLDER.fullmatch(secret):
        raise ValueError(f"{what} is a placeholder that nothing has filled in, which anyone could guess. {ADVICE}")
