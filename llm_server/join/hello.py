"""What a worker says of itself when it dials, in a header of the handshake."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from llm_server.protocol.endpoints import ModelKind
from llm_server.protocol.errors import ApiError
from llm_server.settings import values
from llm_server.settings.model import Mode, ShortName

ROUTE = "/join"
HEADER = "X-Worker"
MOST_MODELS = 64
MOST_SLOTS = 2048
MOST_TOKENS = 10**9

MODEL_NAME = r"^[!-~]([ -~]{0,198}[!-~])?$"
ModelName = Annotated[str, Field(pattern=MODEL_NAME), AfterValidator(values.name)]
Tokens = Annotated[int, Field(ge=1, le=MOST_TOKENS)]


class Hello(BaseModel):
    """The fields after `instance` are those of a configured backend. None of them is an address or a command."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    protocol: Literal[1]
    name: ShortName
    instance: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]  # random. It lets a worker replace its own connection
    concurrent_gens: Annotated[int, Field(ge=1, le=MOST_SLOTS)] | None = None
    models: Annotated[dict[ModelName, ModelName], Field(min_length=1, max_length=MOST_MODELS)] | None = None
    mode: Mode | None = None
    kind: ModelKind | None = None
    context_length: Tokens | None = None
    cache_tokens: Tokens | None = None
    continues_replies: bool | None = None


def read_hello(header: str) -> Hello:
    try:
        return Hello.model_validate_json(header)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ascii(problem["loc"][0])[:50] if problem["loc"] else "header"
        message = f"The worker's {field} is refused: {problem['msg']}. Run the same version of llm-server as the proxy."
        raise ApiError(400, message, "invalid_worker") from None
