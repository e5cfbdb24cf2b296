"""Every setting, with its default. schema.py makes the editors' schema and the manual's page from the descriptions."""

import hashlib
import ipaddress
from datetime import date
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)

from llm_server.protocol import money
from llm_server.protocol.endpoints import ModelKind
from llm_server.protocol.usage import Usage
from llm_server.settings import values
from llm_server.settings.values import command, is_local

DEFAULT_REDIS_URL = "redis://127.0.0.1:6379"
MEGABYTE = 2**20
LOWEST_PRIORITY, HIGHEST_PRIORITY = -100, 100

Mode = Literal["openai", "ollama", "fastchat", "vllm-demo", "whisper.cpp"]
AnyCase = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)
Count = Annotated[int, Field(ge=1, le=10**12)]
Positive = Annotated[float, Field(gt=0, le=10**6)]
CountOrZero = Annotated[int, Field(ge=0, le=10**12)]
SecondsOrZero = Annotated[float, Field(ge=0, le=10**6)]
Money = Annotated[float, Field(ge=0, le=10**9), AfterValidator(values.money)]
Folder = Annotated[Path, AfterValidator(values.folder)]
Name = Annotated[str, AfterValidator(values.name)]
ShortName = Annotated[str, AfterValidator(values.short_name)]
Names = Annotated[tuple[Name, ...], BeforeValidator(values.one_or_many)]
ModelNames = Annotated[
    dict[Name, Name], BeforeValidator(values.name_mapping, json_schema_input_type=list[str] | dict[str, str])
]
Command = Annotated[tuple[str, ...], BeforeValidator(command, json_schema_input_type=str | list[str | float])]
Secret = Annotated[str, AfterValidator(values.secret)]
Digest = Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")]
WebUrl = Annotated[str, AfterValidator(values.web_url)]
RedisUrl = Annotated[str, AfterValidator(values.redis_url)]
Networks = Annotated[tuple[Annotated[str, AfterValidator(values.network)], ...], BeforeValidator(values.one_or_many)]
Origins = Annotated[tuple[Annotated[str, AfterValidator(values.origin)], ...], BeforeValidator(values.one_or_many)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, given: Any) -> Any:
        """A section or list whose entries were all commented out reads as null."""
        if not isinstance(given, dict):
            return given
        groups = {k for k, field in cls.model_fields.items() if isinstance(field.default, tuple | dict | Section)}
        return {key: value for key, value in given.items() if value is not None or key not in groups}


class Backend(Section):
    """Each entry is a backend: an engine that requests are sent to."""

    backend_url: Annotated[str, AfterValidator(values.backend_url)]
    """The engine's address, with or without /v1. It may have a path and a query string."""
    name: Name | None = None
    """For logs, usage and metrics. Default: its URL."""
    concurrent_gens: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """Its slots: the requests that it may have open at once. Default: what it reports or its load shows, or a guess."""
    reserved_slots: Annotated[int, Field(ge=0, le=100_000)] = 0
    """Slots kept for clients that have nothing running, or a priority above 0."""
    mode: Annotated[Mode, AnyCase] | None = None
    """Its protocol. Default: recognised by asking it."""
    api_key: Secret | None = Field(default=None, repr=False)
    """Sent to it as a Bearer token."""
    headers: Annotated[dict[str, str], Field(max_length=32), AfterValidator(values.headers)] = Field(
        default={}, repr=False
    )
    """Sent to it with every request, such as Azure's api-key."""
    models: ModelNames | None = None
    """The models to serve from it: a list, or a mapping from our name to the engine's. Default: all that it lists."""
    kind: ModelKind | dict[Name, ModelKind] | None = None
    """What its models are for, or a mapping from model to kind. Default: what it reports, else chat."""
    context_length: Count | None = None
    """The most tokens in one request. Default: what it reports."""
    cache_tokens: Count | None = None
    """The size of its KV cache. Long sessions are admitted only while they fit in it. Default: what it reports."""
    chat_template: str | None = None
    """A Jinja template that turns messages into a prompt, for modes vllm-demo and fastchat."""
    continues_replies: bool | None = None
    """Whether it can continue a partial assistant message after a failover. Default: by kind of engine."""
    overflow_after: SecondsOrZero | None = None
    """It takes only requests that have waited, or would wait, for this many seconds."""
    hosted: bool | None = None
    """Whether it is a third party's. Default: true with overflow_after, or for a public https address."""
    start: Command | None = Field(default=None, repr=False)
    """Starts the engine when a request wants one of its `models`. Text or a list of words, run with no shell."""
    stop: Command | None = Field(default=None, repr=False)
    """Stops it. Default: SIGTERM to its process group, then SIGKILL."""
    devices: Names = ()
    """Backends that share one of these names never run together."""
    idle_stop: Annotated[float, Field(gt=0, le=10**9)] | None = 600
    """Seconds without a request after which it is stopped. With null, it is stopped only to make room."""
    runs_on: Name | None = None
    """The host name, or --name, of the daemon that may serve it and run `start`. Default: any."""
    max_loaded_models: Count | None = None
    """How many models fit at once, in an engine that swaps them itself. Default: what it reports, else no limit."""

    _repeats_a_url: bool = PrivateAttr(default=False)  # of an earlier entry
    _shares_a_url: bool = PrivateAttr(default=False)  # with an entry on another machine

    def kind_of(self, model: str) -> ModelKind | None:
        if isinstance(self.kind, dict):
            return self.kind.get(model) or self.kind.get(model.removesuffix(":latest"))
        return self.kind

    @property
    def public_url(self) -> str:
        return values.without_credentials(self.backend_url)

    @property
    def is_hosted(self) -> bool:
        if self.hosted is not None:
            return self.hosted
        url = urlsplit(self.public_url)
        return self.overflow_after is not None or (url.scheme == "https" and not is_local(url.hostname or ""))

    @property
    def label(self) -> str:
        return self.name or (f"{self.public_url} on {self.runs_on}" if self._shares_a_url else self.public_url)

    @property
    def location(self) -> str:
        """Its URL, and for a loopback one the machine, since that is another engine on each."""
        is_per_machine = self.runs_on and values.is_loopback(self.public_url)
        return f"{self.public_url} on {str(self.runs_on).lower()}" if is_per_machine else self.public_url

    @property
    def address(self) -> str:
        """Where it listens, and on which machine."""
        return f"{self.runs_on or ''}//{urlsplit(self.public_url).netloc}"

    @property
    def own_devices(self) -> tuple[str, ...]:
        """What it needs to itself. Its address counts as a device, since two engines cannot listen on it together."""
        return (*self.devices, self.address) if self.start else self.devices

    @cached_property
    def id(self) -> str:
        """It follows the URL, so that naming a backend while it runs does not give its slots out twice."""
        return _backend_id(f"{self.location} {self.name}" if self._repeats_a_url else self.location)

    @property
    def ids_in_0_2_0(self) -> set[str]:
        """Under which that release may have stored it as drained."""
        return {_backend_id(self.public_url), _backend_id(f"{self.public_url} {self.name}")}

    @model_validator(mode="after")
    def _can_be_started(self) -> Self:
        if self.start and not self.models:
            raise ValueError("a backend with `start` cannot be asked while it is stopped; list its `models`")
        if self.stop and not self.start:
            raise ValueError("`stop` needs a `start`")
        return self

    @model_validator(mode="after")
    def _reserves_no_more_than_it_has(self) -> Self:
        if self.concurrent_gens and self.reserved_slots > self.concurrent_gens:
            raise ValueError("reserved_slots cannot be more than concurrent_gens")
        return self


def _backend_id(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:10]


class Alias(Section):
    """Each entry is another name for a model. `NAME: MODEL` is short for `NAME: {model: MODEL}`."""

    model: Name
    """The model that answers."""
    defaults: Annotated[dict[str, Any], AfterValidator(values.request_defaults)] = {}
    """Fields in OpenAI's form, for a request that does not set them itself."""


class Price(Section):
    """Each price is for a million tokens, in any one currency. A model without a price is free."""

    input: Money = 0
    """For prompt tokens."""
    cached: Money | None = None
    """For prompt tokens that were cached. Default: the same as `input`."""
    output: Money = 0
    """For generated tokens."""

    @property
    def is_free(self) -> bool:
        return not (self.input or self.cached or self.output)

    def of(self, usage: Usage) -> int:
        if self.is_free:
            return 0
        cached = self.input if self.cached is None else self.cached
        parts = ((usage.prompt - usage.cached, self.input), (usage.cached, cached), (usage.generated, self.output))
        return sum(tokens * money.per_token(price) for tokens, price in parts)


class Limits(Section):
    """These hold for each client: a key, or else an IP address. null lifts any but `body_mb`."""

    simultaneous_requests_per_ip: Count | None = 32
    """Running requests. Further ones wait."""
    queued_requests_per_ip: CountOrZero | None = 2048
    """Waiting requests. Further ones get 429."""
    requests_per_minute: Count | None = 3000
    """Beyond it, requests get 429."""
    tokens_per_minute: Count | None = None
    """Beyond it, requests wait. A cached token counts as a tenth."""
    max_output_tokens: Count | None = None
    """Clamps max_tokens, and fills it in where it is missing."""
    tokens_per_day_per_ip: Count | None = None
    """Prompt and generated tokens for a client without a key, per UTC day."""
    sockets_per_ip: Count | None = 32
    """Open websockets, per front process."""
    body_mb: Positive = 32
    """The size of one request."""


class KeyLimits(Section):
    """A limit that is left out is inherited, from the group or else from the top-level `limits`. null lifts it."""

    simultaneous_requests: Count | None = None
    """Running requests. Further ones wait. Default: inherited."""
    queued_requests: CountOrZero | None = None
    """Waiting requests. Further ones get 429. Default: inherited."""
    requests_per_minute: Count | None = None
    """Beyond it, requests get 429. Default: inherited."""
    tokens_per_minute: Count | None = None
    """Beyond it, requests wait. A cached token counts as a tenth. Default: inherited."""
    max_output_tokens: Count | None = None
    """Clamps max_tokens, and fills it in where it is missing. Default: inherited."""


class Quotas(Section):
    """Once one of these is used up, requests get 429."""

    tokens_per_day: Count | None = None
    """Prompt and generated tokens per UTC day. A cached token counts as a tenth."""
    tokens_per_month: Count | None = None
    """The same for a calendar month."""
    budget_per_day: Money | None = None
    """Per UTC day, in the currency of `prices`. Once it is spent, only models without a price can be used."""
    budget_per_month: Money | None = None
    """The same for a calendar month."""


class ModelLimits(Quotas):
    """Each entry holds for all the models that its name or glob matches, together."""

    requests_per_minute: Count | None = None
    """Beyond it, requests get 429."""
    tokens_per_minute: Count | None = None
    """Beyond it, requests wait. A cached token counts as a tenth."""


class Allowance(Quotas):
    """What one key, group or person may use."""

    per_model: Annotated[dict[Name, ModelLimits], Field(max_length=32)] = {}
    """Further limits for some models, by a model's name or a glob."""


class EachUser(Allowance):
    """One person's quotas and limits."""

    limits: KeyLimits = KeyLimits()
    """For that person alone."""


class Terms(Allowance):
    """What a key or a group is granted."""

    name: Name
    """For logs, usage and the admin page."""
    priority: Annotated[int, Field(ge=LOWEST_PRIORITY, le=HIGHEST_PRIORITY)] = 0
    """Larger goes first."""
    weight: Annotated[float, Field(ge=0.001, le=1000)] = 1
    """Its share of tokens within a priority."""
    models: Names | None = None
    """The models that it may use; globs work. Default: all."""
    limits: KeyLimits = KeyLimits()
    """These replace the top-level `limits`. A group's hold for each of its keys separately."""
    system: bool = False
    """For monitors. It lifts the limits that are not set here, and keeps the traffic out of public figures."""
    per_user: bool = False
    """The users of the front end that holds this key take fair turns, and each has their own usage."""
    overflow: bool = True
    """false keeps its prompts from every hosted backend."""
    joined: bool | None = None
    """false keeps its prompts from every joined worker. Default: the same as `overflow`."""
    each_user: EachUser = EachUser()
    """It holds for each user of a per_user key. In a group, also for each other key and each person who signs in."""
    max_users: Annotated[int, Field(ge=1, le=100_000)] = 2000
    """Users that a per_user key may name in a month. Further ones count as one."""
    expires: Annotated[date, WrapValidator(values.day)] | None = None
    """The last day, in UTC, on which it works."""


class Group(Terms):
    """A group's keys share its quotas and its weight, and inherit the other terms that they do not set."""

    share_cache: bool = False
    """Its members share one prefix cache, so each can test a guess at another's prompt."""
    admins: Names = ()
    """Who may manage its keys and see its usage: sign-on rules, or `key:NAME` for the holder of a key."""


class Key(Terms):
    """Each entry is a key that a client may send."""

    key: Secret | None = Field(default=None, repr=False)
    """The key as text. Give this or key_sha256."""
    key_sha256: Digest | None = Field(default=None, repr=False)
    """The SHA-256 of the key, in hex."""
    group: Name | None = None
    """A group from `groups`, or a managed one."""

    @property
    def digest(self) -> str:
        return self.key_sha256.lower() if self.key_sha256 else key_digest(self.key or "")

    @model_validator(mode="after")
    def _one_form_of_key(self) -> Self:
        if (self.key is None) == (self.key_sha256 is None):
            raise ValueError("give exactly one of key and key_sha256")
        return self


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode("utf-8", "replace")).hexdigest()


class JoinToken(Section):
    """A token lets engines join with `llm-server join`. Whoever holds it sees the prompts that its workers get."""

    name: ShortName
    """It begins its workers' names. Up to 64 letters, digits, dots, dashes and underscores."""
    token: Secret | None = Field(default=None, repr=False)
    """The token as text. Give this or token_sha256."""
    token_sha256: Digest | None = Field(default=None, repr=False)
    """The SHA-256 of the token, in hex."""
    models: Annotated[Names, Field(min_length=1, max_length=64)]
    """The models that its workers may serve; globs work."""
    max_workers: Annotated[int, Field(ge=1, le=1000)] = 64
    """How many may be joined at once."""
    chat_template: str | None = None
    """As a backend's, for its workers of modes vllm-demo and fastchat."""

    @property
    def digest(self) -> str:
        return self.token_sha256.lower() if self.token_sha256 else key_digest(self.token or "")

    def allows(self, model: str) -> bool:
        spellings = (model, model.removesuffix(":latest"))
        return any(name == glob or fnmatchcase(name, glob) for name in spellings for glob in self.models)

    @model_validator(mode="after")
    def _one_form_of_token(self) -> Self:
        if (self.token is None) == (self.token_sha256 is None):
            raise ValueError("give exactly one of token and token_sha256")
        return self


class Oidc(Section):
    issuer: Annotated[WebUrl, AfterValidator(lambda url: url.removesuffix("/.well-known/openid-configuration"))]
    """The provider's address, before /.well-known/openid-configuration."""
    client_id: Name
    """The id under which the provider knows this server."""
    client_secret: Secret | None = Field(default=None, repr=False)
    """Leave it out for a public client."""
    public_url: WebUrl
    """This server as people reach it. Register PUBLIC_URL/account/callback with the provider."""
    scopes: Names = ("openid", "email", "profile")
    """What to ask the provider for. Some send groups only if this has `groups`."""
    groups_claim: Name = "groups"
    """The claim that lists a person's groups. Dots reach inside one, as in realm_access.roles."""
    trust_email: bool = False
    """Count an email that the provider does not mark as verified. Only if people cannot choose their own there."""


class TrustedHeaders(Section):
    """The headers in which a reverse proxy names whom it has signed in."""

    user: Name
    """It holds an id that never passes to another person, such as X-Forwarded-User."""
    name: Name | None = None
    """It holds the person's name, such as X-Forwarded-Preferred-Username."""
    email: Name | None = None
    """It holds their email, such as X-Forwarded-Email."""
    groups: Name | None = None
    """It holds their groups, such as X-Forwarded-Groups."""
    separator: Name = ","
    """Between groups."""


class SignOn(Section):
    """A rule is one of the provider's groups, `email:ADDRESS`, or "*" for everyone. Globs work."""

    oidc: Oidc | None = None
    """Sign in at an OIDC provider. Give this or `headers`."""
    headers: TrustedHeaders | None = None
    """Believe a reverse proxy in `trusted_proxies`."""
    allow: Names
    """Rules for who may sign in."""
    admins: Names = ()
    """Rules for who may also use the admin page and API."""
    groups: dict[Name, Name] = {}
    """A mapping from a rule to a group here. The first that matches counts."""
    each_user: EachUser = EachUser()
    """For each person, where their group's each_user does not say."""
    max_keys: Annotated[int, Field(ge=1, le=20)] = 3
    """Keys that one person may hold at once."""
    lapse_days: Annotated[int, Field(ge=1, le=3650)] = 90
    """A person's keys stop working this long after they last signed in."""
    session_hours: Annotated[float, Field(ge=0.0003, le=720)] = 12
    """How long a sign-in lasts."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.oidc is None) == (self.headers is None):
            raise ValueError("give exactly one of oidc and headers")
        return self


class Queue(Section):
    max_requests: Count = 4096
    """Waiting requests, over all clients. Beyond it, the client with the most loses its newest."""
    max_mb: Positive = 512
    """The size of all waiting requests, and of all requests that one front process holds."""
    max_mb_per_client: Positive = 128
    """The same for one client."""


class Timeouts(Section):
    """All are in seconds."""

    queue: Positive = 600
    """Waiting for a slot."""
    first_token: Positive = 300
    """From getting a slot to a stream's first event."""
    between_tokens: Positive = 120
    """From one event of a backend's stream to the next."""
    plain_reply: Positive = 1800
    """From getting a slot to the whole reply, where the backend is not streaming."""
    outage: SecondsOrZero = 30
    """How long requests wait for a model that has no backend."""
    load: Positive = 300
    """For an engine that is started on demand, or a model that is swapped in, to be ready."""
    keep_alive: Positive = 10
    """How long a stream's headers wait for the first event, and its longest silence after that."""
    client: Positive = 60
    """For a client to send its body, or to read more of its reply. An idle websocket is closed after as long."""
    drain: Positive = 30
    """For requests to finish after SIGTERM."""
    lease: Annotated[float, Field(ge=1, le=600)] = 10
    """How long a silent process keeps its slots. Renewals and health checks run five times as often."""


class Scheduler(Section):
    affinity: bool = True
    """Recognise conversations, to send each back to the backend that has it cached and to keep its room there."""
    warm_wait: Annotated[float, Field(ge=0, le=60)] = 2
    """The longest wait for that backend while another is free, in seconds."""
    pause: bool = True
    """Pause a reply, and continue it later, when a waiting request is owed its slot."""
    swap_wait: SecondsOrZero = 30
    """How long a request waits before a busy model must give up its device, in seconds."""


class Batches(Section):
    enabled: bool = True
    """Accept files and batches. Their prompts and replies are written to the disk."""
    folder: Folder = Path("batches")
    """For their files and stored responses. A relative path starts at data_dir. All fronts must share it."""
    max_file_mb: Positive = 200
    """The size of one upload."""
    max_mb_per_client: Positive = 2048
    """The size of one client's uploads and results."""
    max_mb: Annotated[float, Field(gt=0, le=10**8)] = 20480
    """The same over all clients."""
    keep_days: Annotated[float, Field(gt=0, le=3650)] = 30
    """How long a file is kept, unless its owner asks for less."""


class Responses(Section):
    enabled: bool = True
    """Store Responses on the disk, in batches.folder, and run them in the background when asked."""
    keep_hours: Annotated[float, Field(gt=0, le=10**4)] = 24
    """How long a response is kept."""
    max_mb_per_client: Positive = 64
    """Beyond this, a client's oldest are dropped."""
    max_mb: Positive = 256
    """Over all clients. Beyond this, the client with the most loses its oldest."""


class History(Section):
    """The history of ended requests is in the records' Redis. It holds names and addresses, and no prompt or reply."""

    keep_days: Annotated[float, Field(gt=0, le=3650)] = 14
    """How long a request is kept."""
    max_mb: Positive = 100
    """Beyond this, or a quarter of Redis's maxmemory, the oldest are dropped."""


class Settings(Section):
    listen: Annotated[str, AfterValidator(values.listen_address)] = "127.0.0.1:8400"
    """The address and port. 0.0.0.0:8400 serves other machines, and clients then need a key."""
    web_processes: Annotated[int, Field(ge=1, le=256)] = 1
    """How many processes a front has. Each uses at most one core."""
    data_dir: Folder = Field(default_factory=lambda: platformdirs.user_data_path("llm-server"))
    """Holds the records and the admin key. A relative path starts at this file. Default: the user's data directory."""
    redis_url: RedisUrl | None = Field(default=None, repr=False)
    """The Redis for the queue. Default: a private one under `serve`, else redis://127.0.0.1:6379."""
    records_url: RedisUrl | None = Field(default=None, repr=False)
    """The Redis for keys and usage. Default: a private one under `serve`, else redis_url."""
    cluster: tuple[Backend, ...] = ()
    """The backends."""
    aliases: dict[Name, Annotated[Alias, BeforeValidator(values.alias, json_schema_input_type=str | Alias)]] = {}
    """Other names for models. A name may be a glob."""
    fallbacks: dict[Name, Names] = {}
    """For each model, the models to try, in order, while none of its backends is up."""
    priorities: dict[Name, Annotated[int, Field(ge=LOWEST_PRIORITY, le=HIGHEST_PRIORITY)]] = {}
    """For a model or an alias, what is added to the caller's priority. An alias without an entry has its model's."""
    default_model: Name | None = None
    """The model for a request that names none. Default: the first that the caller may use."""
    prices: dict[Name, Price] = {}
    """By a model's name or a glob. Its own name counts first, and then the first glob that matches."""
    limits: Limits = Limits()
    """What one client may send."""
    queue: Queue = Queue()
    """How much may wait."""
    timeouts: Timeouts = Timeouts()
    """How long things may take."""
    scheduler: Scheduler = Scheduler()
    """Cache routing, pausing and swapping."""
    batches: Batches = Batches()
    """Files and batches."""
    responses: Responses = Responses()
    """Stored and background responses."""
    history: History = History()
    """The history of ended requests."""
    failover: bool = True
    """Continue a broken stream on another backend."""
    auth_required: bool | None = None
    """Whether clients need a key. Default: true beyond loopback, with `sign_on`, and once there has been a key."""
    groups: tuple[Group, ...] = ()
    """Groups of keys, beside those that commands and the admin page manage."""
    keys: tuple[Key, ...] = ()
    """Clients' keys, beside those that commands and the admin page manage."""
    anonymous_models: Names | None = None
    """The models that clients without a key may use; globs work. Default: all."""
    banned: Networks = ()
    """Addresses or CIDRs that get 403."""
    admin_key: Secret | None = Field(default=None, repr=False)
    """Opens the admin page and API. Default: made at the first start, in `data_dir`."""
    metrics_key: Secret | None = Field(default=None, repr=False)
    """Opens /metrics and nothing else."""
    registration_key: Secret | None = Field(default=None, repr=False)
    """Lets FastChat workers register. They see users' prompts."""
    join_tokens: tuple[JoinToken, ...] = ()
    """Tokens for engines that join by dialling out."""
    trusted_proxies: Networks = ()
    """Addresses or CIDRs whose X-Forwarded-For counts."""
    sign_on: SignOn | None = None
    """Lets people sign in at /account and make their own keys."""
    allowed_hosts: Names = ()
    """Host names, beside local ones, under which a keyless proxy on loopback answers."""
    cors_origins: Origins = ()
    """Web pages on other origins that may call the API."""
    allow_media_urls: bool = False
    """Let engines fetch images and other media by URL."""
    separate_caches: bool = True
    """Keep each person's prefix cache apart, so that none can test a guess at another's prompt."""
    log_format: Annotated[Literal["text", "json"], AnyCase] = "text"
    """With json, each line of the log is an object."""

    @field_validator("cluster")
    @classmethod
    def _distinct_backends(cls, cluster: tuple[Backend, ...]) -> tuple[Backend, ...]:
        for backend in cluster:
            same_url = (other for other in cluster if other.public_url == backend.public_url)
            backend._shares_a_url = bool(backend.runs_on) and len({other.location for other in same_url}) > 1
        engines = [f"{each.backend_url} {each.location} {each.api_key} {each.headers} {each.start}" for each in cluster]
        if (repeat := _first_repeat(engines)) is not None:
            raise ValueError(f"{cluster[repeat].public_url} is listed twice with the same key; keep one entry")
        if (repeat := _first_repeat([backend.label for backend in cluster])) is not None:
            raise ValueError(f"{cluster[repeat].label} is listed twice; give each entry a `name` of its own")
        seen = set()
        for backend in cluster:
            backend._repeats_a_url = backend.location in seen
            seen.add(backend.location)
        return cluster

    @field_validator("groups")
    @classmethod
    def _distinct_groups(cls, groups: tuple[Group, ...]) -> tuple[Group, ...]:
        if (repeat := _first_repeat([group.name for group in groups])) is not None:
            raise ValueError(f"two groups are named {groups[repeat].name!r}; rename one")
        return groups

    @field_validator("sign_on")
    @classmethod
    def _headers_need_a_proxy(cls, sign_on: SignOn | None, info: ValidationInfo) -> SignOn | None:
        if sign_on and sign_on.headers and info.data.get("trusted_proxies") == ():
            raise ValueError("`headers` count only from trusted_proxies; list your reverse proxy there")
        return sign_on

    @field_validator("keys")
    @classmethod
    def _distinct_keys(cls, keys: tuple[Key, ...]) -> tuple[Key, ...]:
        if (repeat := _first_repeat([key.name for key in keys])) is not None:
            raise ValueError(f"two keys are named {keys[repeat].name!r}; rename one")
        if (repeat := _first_repeat([key.digest for key in keys])) is not None:
            raise ValueError(f"{keys[repeat].name!r} has the same key as an earlier entry; give it its own")
        return keys

    @field_validator("join_tokens")
    @classmethod
    def _distinct_tokens(cls, tokens: tuple[JoinToken, ...], info: ValidationInfo) -> tuple[JoinToken, ...]:
        if (repeat := _first_repeat([token.name for token in tokens])) is not None:
            raise ValueError(f"two join tokens are named {tokens[repeat].name!r}; rename one")
        own_keys = (info.data.get(name) for name in ("admin_key", "metrics_key", "registration_key"))
        taken = {*(key.digest for key in info.data.get("keys", ())), *map(key_digest, filter(None, own_keys))}
        if (repeat := _first_repeat([*taken, *(token.digest for token in tokens)])) is not None:
            raise ValueError(f"{tokens[repeat - len(taken)].name!r} is also a key or another token; give it its own")
        return tokens

    @property
    def queue_url(self) -> str:
        return self.redis_url or DEFAULT_REDIS_URL

    @property
    def service_keys(self) -> dict[str, str | None]:
        """The keys that are no user's, by their setting's name."""
        own = {"admin_key": self.admin_key, "metrics_key": self.metrics_key, "registration_key": self.registration_key}
        return own | {f"the join token {each.name!r}": each.token for each in self.join_tokens}

    @cached_property
    def keys_by_digest(self) -> dict[str, Key]:
        return {key.digest: key for key in self.keys}

    @cached_property
    def keys_by_name(self) -> dict[str, Key]:
        return {key.name: key for key in self.keys}

    @cached_property
    def trusted_networks(self) -> tuple[values.Network, ...]:
        return tuple(ipaddress.ip_network(text) for text in self.trusted_proxies)

    @cached_property
    def listens_on_loopback(self) -> bool:
        return values.is_loopback(f"//{self.listen}")


def _first_repeat(items: list[str]) -> int | None:
    first: dict[str, int] = {}
    return next((index for index, item in enumerate(items) if first.setdefault(item, index) != index), None)
