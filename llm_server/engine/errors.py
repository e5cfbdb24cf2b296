"""What the engine raises."""


class EngineError(Exception):
    """The engine could not load its model or finish a request."""


class EngineStopped(EngineError):
    """The engine takes no more requests."""


class InvalidRequest(ValueError):
    """The caller must change the request. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def missing_extra(need: str, extra: str) -> EngineError:
    return EngineError(f"{need} needs the `{extra}` extra. In the project's folder, run: pip install '.[{extra}]'")
