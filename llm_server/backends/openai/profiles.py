"""What sets one engine that speaks OpenAI's API apart from another. The defaults are for a server we do not know."""

from collections.abc import Callable
from dataclasses import dataclass

from llm_server.backends.base import Description
from llm_server.backends.openai import checks, fields, kinds, tokenize
from llm_server.backends.transport import Transport
from llm_server.protocol.endpoints import ModelKind
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind


@dataclass(frozen=True)
class Profile:
    name: str

    # How it is recognised and checked
    owner: str | None = None  # `owned_by` in its model list
    info_key: str | None = None  # or a key that only its /info has
    check: Callable[[Transport, list[Json], Description], Description] = checks.listed_only
    guessed_slots: int = 4
    kind_of: Callable[[Transport, Json], ModelKind | None] = kinds.unknown

    # What it is sent
    translate: Callable[[Kind, Json], None] = fields.unchanged
    tokenize: Callable[[Transport, Json], list[int] | None] | None = None
    rerank: tuple[str, str] = ("/v1/rerank", "documents")  # the route, and its field for the documents

    # How it behaves
    stops_after_hang_up: bool = False  # during a plain request
    keeps_connections: bool = True  # after a stream
    continues_chats: bool = False


UNKNOWN = Profile("openai")
PROFILES = (
    Profile(
        "vllm",
        owner="vllm",
        check=checks.vllm,
        kind_of=kinds.vllm,
        guessed_slots=32,
        translate=fields.for_vllm,
        tokenize=tokenize.with_vllm,
        stops_after_hang_up=True,
        continues_chats=True,
    ),
    Profile(
        "sglang",
        owner="sglang",
        check=checks.sglang,
        kind_of=kinds.sglang,
        guessed_slots=32,
        translate=fields.for_sglang,
        tokenize=tokenize.with_sglang,
        stops_after_hang_up=True,
        continues_chats=True,
    ),
    Profile(
        "llama.cpp",
        owner="llamacpp",
        check=checks.llama_cpp,
        kind_of=kinds.llama_cpp,
        translate=fields.for_llama_cpp,
        tokenize=tokenize.with_llama_cpp,
        keeps_connections=False,  # and it does not say that it will close them
        continues_chats=True,
    ),
    Profile(
        "llm-server",
        owner="llm-server",
        translate=fields.for_bundled,
        tokenize=tokenize.with_vllm,
        stops_after_hang_up=True,
        continues_chats=True,
    ),
    Profile(
        "tgi",
        info_key="router",
        check=checks.tgi,
        translate=fields.for_tgi,
        tokenize=tokenize.with_tgi,
        stops_after_hang_up=True,
    ),
    Profile("tei", info_key="max_client_batch_size", check=checks.tei, kind_of=kinds.tei, rerank=("/rerank", "texts")),
    Profile("infinity", owner="infinity", kind_of=kinds.infinity),
    Profile("ollama", owner="library", guessed_slots=1, translate=fields.for_bundled),
    Profile("llama-cpp-python", owner="me", guessed_slots=1, translate=fields.for_llama_cpp),
    Profile("llama-swap", owner="llama-swap"),
    Profile("koboldcpp", owner="koboldcpp"),
    Profile("fastchat-api", owner="fastchat", translate=fields.for_bundled),
)


def by_owner(owner: object) -> Profile | None:
    return next((profile for profile in PROFILES if profile.owner and profile.owner == owner), None)


def by_info(info: Json) -> Profile:
    return next((profile for profile in PROFILES if profile.info_key in info), UNKNOWN)
