"""What the load is sent to: one module each."""

from bench.targets.direct import Direct
from bench.targets.haproxy import FairHAProxy, HAProxy, HashingHAProxy, StickyHAProxy
from bench.targets.litellm import LiteLLM
from bench.targets.llm_server import LastRelease, LlmServer, WithoutOwnTransport, WithoutTicks
from bench.targets.smg import SMG, PreemptingSMG
from bench.targets.thunderagent import ThunderAgent

TARGETS = (
    Direct(),
    HAProxy(),
    FairHAProxy(),
    HashingHAProxy(),
    StickyHAProxy(),
    LiteLLM(),
    SMG(),
    PreemptingSMG(),
    ThunderAgent(),
    LastRelease(),
    WithoutOwnTransport(),
    WithoutTicks(),
    LlmServer(),
)
