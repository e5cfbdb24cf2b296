"""What the load is sent to: one module each."""

from bench.targets.direct import Direct
from bench.targets.haproxy import FairHAProxy, HAProxy, HashingHAProxy
from bench.targets.litellm import LiteLLM
from bench.targets.llm_server import LastRelease, LlmServer
from bench.targets.smg import SMG, PreemptingSMG

TARGETS = (
    Direct(),
    HAProxy(),
    FairHAProxy(),
    HashingHAProxy(),
    LiteLLM(),
    SMG(),
    PreemptingSMG(),
    LastRelease(),
    LlmServer(),
)
