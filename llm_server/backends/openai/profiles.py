"""What sets one engine that speaks OpenAI's API apart from another. The defaults are for a server we do not know."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from llm_server.backends import residency
from llm_server.backends.base import Description, Load
from llm_server.backends.openai import checks, discovery, fields, guards, infill, load, providers, tokenize
from llm_server.backends.reasoning_forms import AS_TOKEN_IDS, IN_THE_CONTENT, ReasoningForm, in_its_field
from llm_server.backends.running_usage import CONTINUOUS_USAGE, TIMINGS, RunningUsage
from llm_server.backends.transport import Transport
from llm_server.protocol.endpoints import ModelKind
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind


@dataclass(frozen=True)
class Profile:
    name: str

    # How it is recognised and checked
    owners: tuple[str, ...] = ()  # `owned_by` in its model list
    info_key: str | None = None  # or a key that only its /info has
    check: Callable[[Transport, list[Json], Description], Description] = checks.listed_only
    checked_at: str | None = None  # in place of its model list, which is then read only once
    read_limits: Callable[[Transport], checks.EngineLimits] | None = None
    guessed_slots: int = 4
    kind_of: Callable[[Transport, Json], ModelKind | None] = discovery.unknown
    lacks_of: Callable[[Transport, Json], list[str] | None] | None = None  # None if that cannot be asked
    read_load: Callable[[Transport], Load | None] | None = None

    # What it is sent
    guard: guards.Guard = guards.nothing
    translate: Callable[[Kind, Json], None] = fields.unchanged
    tokenize: Callable[[Transport, Json], list[int] | None] | None = None
    find_infill: Callable[[Transport, str], infill.Infill | None] = infill.as_a_suffix
    engines_under: str | None = None  # the path at which a gateway has each model's engine
    rerank: tuple[str, str] = ("/v1/rerank", "documents")  # the route, and its field for the documents
    salts_cache: bool = False
    refused_in_a_stream: tuple[str, ...] = ()  # fields that it takes together only in a plain request

    # How it behaves
    stops_after_hang_up: bool = False  # during a plain request
    keeps_connections: bool = True  # after a stream
    cuts_prompts: bool = False  # or may do so
    always_finishes: bool = True
    may_differ: bool = False  # in the shape of its replies, from OpenAI's
    has_chat_logprobs: bool = False  # in a completion
    repeats_prefill: bool = False  # at the start of its reply
    running_usage: RunningUsage | None = None
    read_error: Callable[[ApiError], ApiError] | None = None

    # How it continues a reply
    continues_chats: bool = False
    reasoning_forms: tuple[ReasoningForm, ...] = (in_its_field,)

    # How it makes room for another model
    swapper: type[residency.Swapper] = residency.Swapper
    sleeper: type[residency.VllmSleep] | None = None


UNKNOWN = Profile("openai", guard=guards.unknown, always_finishes=False, cuts_prompts=True, may_differ=True)
PROVIDERS = (
    replace(
        UNKNOWN,
        name="mistral",
        owners=("mistralai",),
        translate=fields.for_mistral,
        find_infill=infill.mistral,
        repeats_prefill=True,
    ),
    replace(UNKNOWN, name="gemini", owners=("google",), translate=fields.for_gemini),
)
PROFILES = (
    Profile(
        "vllm",
        owners=("vllm",),
        check=checks.vllm,
        kind_of=discovery.vllm,
        read_load=load.vllm,
        sleeper=residency.VllmSleep,
        guessed_slots=32,
        guard=guards.vllm,
        translate=fields.for_vllm,
        lacks_of=discovery.vllm_lacks,
        find_infill=partial(infill.by_special_tokens, tokenize.with_vllm),
        tokenize=tokenize.with_vllm,
        salts_cache=True,
        stops_after_hang_up=True,
        running_usage=CONTINUOUS_USAGE,
        continues_chats=True,
        reasoning_forms=AS_TOKEN_IDS,
    ),
    Profile(
        "sglang",
        owners=("sglang",),
        check=checks.sglang,
        read_limits=checks.sglang_limits,
        kind_of=discovery.sglang,
        read_load=load.sglang,
        guessed_slots=32,
        guard=guards.sglang,
        translate=fields.for_sglang,
        lacks_of=discovery.sglang_lacks,
        find_infill=partial(infill.by_special_tokens, tokenize.with_sglang),
        tokenize=tokenize.with_sglang,
        salts_cache=True,
        stops_after_hang_up=True,
        running_usage=CONTINUOUS_USAGE,
        continues_chats=True,
        reasoning_forms=IN_THE_CONTENT,
    ),
    Profile(
        "llama.cpp",
        owners=("llamacpp",),
        check=checks.llama_cpp,
        kind_of=discovery.llama_cpp,
        guard=guards.llama_cpp,
        swapper=residency.LlamaCppRouter,
        translate=fields.for_llama_cpp,
        lacks_of=discovery.llama_cpp_lacks,
        find_infill=infill.llama_cpp,
        tokenize=tokenize.with_llama_cpp,
        refused_in_a_stream=("tools", "logprobs"),
        keeps_connections=False,  # and it does not say that it will close them
        has_chat_logprobs=True,
        running_usage=TIMINGS,
        continues_chats=True,
    ),
    Profile(
        "llm-server",
        owners=("llm-server",),
        translate=fields.for_bundled,
        tokenize=tokenize.with_vllm,
        lacks_of=discovery.tokenizer_lacks,
        find_infill=partial(infill.by_special_tokens, tokenize.with_vllm),
        stops_after_hang_up=True,
        continues_chats=True,
    ),
    Profile(
        "tgi",
        info_key="router",
        check=checks.tgi,
        guard=guards.tgi,
        translate=fields.for_tgi,
        tokenize=tokenize.with_tgi,
        lacks_of=discovery.tokenizer_lacks,
        find_infill=partial(infill.by_special_tokens, tokenize.with_tgi),
        stops_after_hang_up=True,
        read_error=providers.read_tgis_error,
    ),
    Profile(
        "tei", info_key="max_client_batch_size", check=checks.tei, kind_of=discovery.tei, rerank=("/rerank", "texts")
    ),
    Profile("infinity", owners=("infinity",), kind_of=discovery.infinity),
    Profile(
        "ollama",
        owners=("library",),
        guessed_slots=1,
        translate=fields.for_bundled,
        cuts_prompts=True,
        swapper=residency.Ollama,
    ),
    Profile(
        "llama-cpp-python",
        owners=("me",),
        checked_at="/openapi.json",  # a stream ends as soon as anything asks for the model list
        guessed_slots=1,
        translate=fields.for_llama_cpp_python,
    ),
    Profile(
        "llama-swap",
        owners=("llama-swap",),
        engines_under="/upstream",
        may_differ=True,
        guard=guards.any_engine,
        translate=fields.for_any_engine,
        always_finishes=False,
        swapper=residency.LlamaSwap,
    ),
    Profile("koboldcpp", owners=("koboldcpp",), find_infill=infill.never, always_finishes=False, cuts_prompts=True),
    Profile(
        "fastchat-api",
        owners=("fastchat",),
        find_infill=infill.never,
        translate=fields.for_bundled,
        always_finishes=False,
    ),
)


def by_owner(owner: object) -> Profile | None:
    return next((profile for profile in PROFILES if owner in profile.owners), None)


def by_info(info: Json) -> Profile | None:
    return next((profile for profile in PROFILES if profile.info_key in info), None)


def by_provider(entries: list[Json]) -> Profile:
    """Every model must be the provider's, since resellers name each model's maker as its owner."""
    owners = tuple({str(entry.get("owned_by")) for entry in entries})
    return next((profile for profile in PROVIDERS if profile.owners == owners), UNKNOWN)
