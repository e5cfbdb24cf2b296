"""Which daemon a backend's `runs_on` means."""

import socket

from llm_server.settings.model import Backend

NAME_VARIABLE = "LLM_SERVER_NAME"


class DaemonName:
    """A daemon's --name, or else its host name with or without the domain, in any case."""

    def __init__(self, given: str | None) -> None:
        self.text = given or socket.gethostname()
        self._spellings = {self.text.lower(), (given or self.text.partition(".")[0]).lower()}

    def may_serve(self, backend: Backend) -> bool:
        return backend.runs_on is None or backend.runs_on.lower() in self._spellings

    def why_not(self, backend: Backend) -> str:
        return (
            f"{backend.label} is served only while a daemon named {backend.runs_on!r} runs, and one on this machine is "
            f"named {self.text!r}. If it should run here, correct its runs_on."
        )
