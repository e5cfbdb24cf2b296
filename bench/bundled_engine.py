"""Tokens per second of the bundled engine, llama-server and transformers, for one request and for eight at once."""

import argparse
import json
import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import requests

from tests.support.installs import REPOSITORY, extras_python, model_folder
from tests.support.real_engines import MODEL, bundled_engine, llama_server

PLACES = ("river", "forest", "castle", "village", "desert", "mountain", "garden", "city")
PROMPTS = [f"Once upon a time, near a {place}," for place in PLACES]
REPLY_TOKENS = 48
WANTED_GAIN = 2.5


def ask_server(url, prompts, reply_tokens):
    def ask(prompt):
        body = {"model": MODEL, "prompt": prompt, "max_tokens": reply_tokens, "temperature": 0}
        reply = requests.post(f"{url}/v1/completions", json=body | {"ignore_eos": True, "cache_prompt": False})
        reply.raise_for_status()
        return reply.json()["usage"]["completion_tokens"]

    with ThreadPoolExecutor(len(prompts)) as pool:
        return sum(pool.map(ask, prompts))


@contextmanager
def transformers_generate(environment):
    """transformers' own `generate`, with no server around it, in a process that has the library."""
    command = [extras_python(), "-c", TRANSFORMERS_PROGRAM, model_folder()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=REPOSITORY, env=os.environ | environment, **pipes) as process:

        def ask(prompts, reply_tokens):
            print(json.dumps([prompts, reply_tokens]), file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield ask


TRANSFORMERS_PROGRAM = """
import json, sys, torch, transformers
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], padding_side="left")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
for prompts, count in map(json.loads, sys.stdin):
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    whole = model.generate(**batch, do_sample=False, min_new_tokens=count, max_new_tokens=count)
    print(whole.numel() - batch.input_ids.numel(), flush=True)
"""


def start_contenders(stack, threads):
    environment = {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads)}
    servers = {
        "Bundled engine, numpy (float32)": bundled_engine("--runner", "numpy", environment=environment),
        "Bundled engine, transformers (float32)": bundled_engine(
            "--runner", "transformers", python=extras_python(), environment=environment
        ),
        "llama-server (8-bit)": llama_server(slots=len(PROMPTS), extra_args=("-t", threads)),
    }
    contenders = {name: partial(ask_server, stack.enter_context(server).url) for name, server in servers.items()}
    contenders["transformers' `generate` (float32)"] = stack.enter_context(transformers_generate(environment))
    return contenders


def tokens_per_second(ask, prompts):
    started = time.perf_counter()
    tokens = ask(prompts, REPLY_TOKENS)
    if tokens != REPLY_TOKENS * len(prompts):
        raise RuntimeError(f"Asked for {REPLY_TOKENS * len(prompts)} tokens and got {tokens}.")
    return tokens / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1, help="CPU threads for each contender")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        contenders = start_contenders(stack, options.threads)
        for ask in contenders.values():
            ask(PROMPTS, 2)
        speeds = {name: ([], []) for name in contenders}
        for _ in range(options.rounds):  # in turn, so that a busy spell hits every contender
            for name, ask in contenders.items():
                speeds[name][0].append(tokens_per_second(ask, PROMPTS[:1]))
                speeds[name][1].append(tokens_per_second(ask, PROMPTS))

    medians = {name: [statistics.median(runs) for runs in both] for name, both in speeds.items()}
    print(f"SmolLM2-135M, {REPLY_TOKENS} tokens a reply, threads: {options.threads}, median of {options.rounds}.\n")
    print("| Engine | 1 request, tokens/s | 8 at once, tokens/s | Gain |\n|---|--:|--:|--:|")
    for name, (alone, together) in medians.items():
        print(f"| {name} | {alone:.0f} | {together:.0f} | {together / alone:.2f}x |")
    alone, together = next(iter(medians.values()))
    print(f"\nThe numpy runner {'meets' if together / alone >= WANTED_GAIN else 'MISSES'} its goal of {WANTED_GAIN}x.")


if __name__ == "__main__":
    main()
