"""What the daemon needs from any engine. Requests and replies are in the OpenAI form on this side."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from llm_server.backends import too_long
from llm_server.backends.reasoning_forms import ReasoningForm, in_its_field
from llm_server.backends.residency import Swapper, VllmSleep
from llm_server.backends.running_usage import RunningUsage
from llm_server.backends.slices import embed_in_slices
from llm_server.backends.transport import Transport
from llm_server.protocol.endpoints import ModelKind, not_served
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind, Upload
from llm_server.scheduler.backends import Cache, CacheCounts
from llm_server.settings.model import Backend
from llm_server.settings.warnings import is_known


@dataclass(frozen=True)
class Description:
    engine: str
    contexts: dict[str, int]  # model -> context length, 0 if unknown
    slots: int | None = None  # as reported
    guessed_slots: int = 4
    continues: tuple[Kind, ...] = ("completion",)  # whose partial replies it can continue
    most_inputs: int | None = None  # in one request for embeddings
    unloaded: tuple[str, ...] = ()  # models that it would have to load first
    kinds: dict[str, ModelKind] = field(default_factory=dict)  # of the models whose kind it states
    lacks: dict[str, list[str]] = field(default_factory=dict)  # model -> "tools", "vision" or "thinking", if it says
    max_loaded: int | None = None  # models that it holds at once, if it swaps them
    is_asleep: bool = False
    listed: tuple[str, ...] = ()  # its own names for its models
    cache: Cache | None = None
    cache_counts: CacheCounts | None = None

    def warnings_about(self, config: Backend) -> list[str]:
        """Warnings for the backend's `models` that the engine does not list. Some engines answer to any name."""
        unlisted = [name for name in (config.models or {}).values() if not is_known(name, self.listed)]
        return [
            f"Backend {config.label} may refuse the model {name!a}, since it lists only "
            f"{', '.join(map(ascii, self.listed[:20]))}. Write `models: {{OUR-NAME: ITS-NAME}}`."
            for name in (unlisted[:10] if self.listed else ())
        ]


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    memory: float  # the share of its KV cache in use
    preemptions: int = 0  # since it started


class Adapter(ABC):
    """Every method may raise ApiError (the engine's answer), BackendUnreachable, BackendBroke or MalformedOutput.

    The greenlet may be killed at any point, and must then leave no connection open.
    """

    # For an engine that keeps generating after a hang-up: stream from it even for a plain request.
    always_streams = True
    always_finishes = False  # a whole reply has a finish reason
    cuts_prompts = False  # that are too long, and says nothing
    salts_cache = False  # by `cache_salt`
    running_usage: RunningUsage | None = None
    reasoning_forms: tuple[ReasoningForm, ...] = (in_its_field,)

    def __init__(self, config: Backend, transport: Transport) -> None:
        self.config = config
        self.transport = transport

    @abstractmethod
    def describe(self) -> Description:
        """The health check: raises unless the engine can serve."""

    @abstractmethod
    def stream(self, kind: Kind, body: Json) -> Generator[bytes, None, None]:
        """Runs of whole SSE events: OpenAI chunks, one with usage if it is known, then sse.DONE if the engine
        marked the end. A stream that stops with neither a finish reason nor sse.DONE counts as broken.
        """

    @abstractmethod
    def reply(self, kind: Kind, body: Json) -> Json:
        """A whole reply. Called for embeddings, and for plain requests unless `always_streams` is set."""

    def send(
        self, kind: Kind, body: Json, uploads: Sequence[Upload], on_media_type: Callable[[str], None]
    ) -> Generator[bytes, None, None]:
        """The bytes of the reply to a request that generates no text. Their media type is JSON unless it is given."""
        if kind != "embedding":
            raise not_served(kind, body["model"])
        yield from embed_in_slices(lambda part: self.reply(kind, part), body)

    def can_stream(self, body: Json) -> bool:
        return True

    def explain(self, error: ApiError) -> ApiError:
        """The engine's error, with the status and code that say whose fault it is."""
        if error.status == 401:  # its text may quote the admin's key
            return ApiError(
                502, "The backend refused the proxy's key. Ask the admin to check it.", "backend_unauthorized"
            )
        return too_long.named(error)

    def load(self) -> Load | None:
        """None for an engine that does not report it."""
        return None

    def count_tokens(self, kind: Kind, body: Json) -> Json | None:
        """`{"count": n, "tokens": [...]}` (tokens if known) for a `prompt` or `messages`; None without a tokenizer."""
        return None

    def swapper(self) -> Swapper:
        return Swapper(self.transport)

    def sleeper(self) -> VllmSleep | None:
        """None for a kind of engine that has no sleep mode."""
        return None
