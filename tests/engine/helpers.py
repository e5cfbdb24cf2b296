import json
from collections import defaultdict

import requests

from llm_server.engine import Sampling

ENDLESS = {"max_tokens": 900_000, "temperature": 0}


def greedy(max_tokens, **more):
    return Sampling(temperature=0, max_tokens=max_tokens, **more)


def run_until_idle(engine):
    outputs = defaultdict(list)
    while engine.queue_length:
        for output in engine.step():
            outputs[output.request_id].append(output)
    return outputs


def run_alone(engine, prompt, sampling):
    engine.add_request(prompt, sampling, "alone")
    return run_until_idle(engine)["alone"]


def text_of(outputs):
    return "".join(output.text for output in outputs)


def tokens_of(outputs):
    return [token for output in outputs for token in output.token_ids]


def queue_length(server):
    return requests.post(f"{server.url}/worker_get_status").json()["queue_length"]


def endless_stream(server, **changes):
    """The lines of a completion that goes on until it is closed."""
    body = {"prompt": "Hi", "stream": True, "ignore_eos": True, **ENDLESS, **changes}
    return requests.post(f"{server.url}/v1/completions", json=body, stream=True, timeout=60)


def last_event(lines):
    return json.loads([line for line in lines if line][-1].removeprefix(b"data: "))
