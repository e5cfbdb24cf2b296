"""Real `llm-server join` processes."""

from tests.support.processes import LLM_SERVER, Process
from tests.support.waiting import wait_until

TOKEN = "join-0123456789abcdef0123456789abcdef"
JOIN_TOKENS = [{"name": "lab", "token": TOKEN, "models": ["m", "qwen-*"]}]


def start_worker(folder, url, engine_url, name, *flags, token=TOKEN, env=None, prefix=()):
    command = [*prefix, *LLM_SERVER, "join", url, "--backend", engine_url, "--name", name, *flags]
    log = folder / f"worker-{name}-{len(list(folder.glob('worker-*')))}.log"
    return Process(command, log, {"LLM_SERVER_JOIN_TOKEN": token, **(env or {})})


def state_of(stack, name):
    return next((backend for backend in stack.backends() if backend["name"] == name), {})


def wait_joined(stack, worker, name):
    try:
        wait_until(lambda: state_of(stack, name).get("up"), f"{name} to be up", 60)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{worker.log}\n{stack.logs}") from None
    stack.wait_for_leader()
    return worker
