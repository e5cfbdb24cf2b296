"""Measures the engine against transformers' own results. It runs where that extra is installed, and prints JSON."""

import json
import sys
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers

from llm_server.engine import Engine, EngineOptions, Sampling
from tests.engine.stages import split_engine
from tests.engine.tiny_model import VOCABULARY_SIZE, write_tokenizer


def compare(folder, runner, prompts, reply_tokens, stages=1):
    """The first prompt runs alone. Then all run, joining two steps apart, and the second is aborted midway."""
    engine, workers = (
        (Engine(EngineOptions(folder, runner)), []) if stages == 1 else split_engine(folder, runner, stages)
    )
    prompts = [engine.card.accept(prompt, None) for prompt in prompts]
    logits_seen = record_logits(engine)
    sampling = Sampling(temperature=0, max_tokens=reply_tokens, ignore_eos=True)
    joins = {0: 0} | {reply_tokens + 2 + 2 * number: number for number in range(len(prompts))}
    replies, embeddings, step = defaultdict(list), [], 0
    while step <= max(joins) or engine.queue_length:
        if step in joins:
            engine.add_request(prompts[joins[step]], sampling, str(step))
        if step == max(joins):
            engine.add_request(prompts[-1], None, "embedding")
            engine.abort(str(reply_tokens + 4))
        for output in engine.step():
            assert not output.error, output.error
            if output.embedding:
                embeddings.append(output.embedding)
            else:
                replies[int(output.request_id)] += output.token_ids
        step += 1

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)
    their_replies, differences = [], []
    for step, reply in replies.items():
        prompt = prompts[joins[step]]
        given = torch.tensor([prompt])
        whole = model.generate(
            given, attention_mask=torch.ones_like(given), max_new_tokens=len(reply), eos_token_id=None
        )
        their_replies.append(whole[0, len(prompt) :].tolist())
        their_logits = model(torch.tensor([prompt + reply])).logits[0].numpy()
        for length in range(len(prompt), len(prompt + reply)):
            for ours in logits_seen[tuple(prompt + reply)[:length]]:
                differences.append(float(abs(ours - their_logits[length - 1]).max()))
    mean = model(torch.tensor([prompts[-1]]), output_hidden_states=True).hidden_states[-1][0].mean(0)
    return {
        "runner": type(engine.runner).__name__,
        "weights": [sum(weight.numel() for weight in worker.runner._model.parameters()) for worker in workers],
        "all_weights": sum(weight.numel() for weight in model.parameters()),
        "splits_prompts": engine.runner.prefill_tokens is not None,
        "replies": list(replies.values()),
        "their_replies": their_replies,
        "logit_differences": differences,
        "embedding_difference": float(abs(np.array(embeddings) - (mean / mean.norm()).numpy()).max()),
    }


def record_logits(engine):
    """The logits of every pass, under the tokens that they follow."""
    seen, histories, forward = defaultdict(list), {}, engine.runner.forward

    def recording(pieces):
        results = forward(pieces)
        for piece, result in zip(pieces, results, strict=True):
            history = histories[id(piece.cache)] = (*histories.get(id(piece.cache), ())[: piece.start], *piece.tokens)
            if piece.wanted == "logits":
                seen[history].append(result)
        return results

    engine.runner.forward = recording
    return seen


def real_model(folder, runner):
    long_prompt = " ".join(f"Line {number} of the report is about rivers." for number in range(25)) + " In short,"
    prompts = ["The capital of France is", "Once upon a time", "def fibonacci(n):", "Héllo 🙂", long_prompt]
    return compare(folder, runner, prompts, 16)


def random_model(family, runner, changes, stages=1):
    shape = {
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "pad_token_id": 0,
        "bos_token_id": 256,
        "eos_token_id": 257,
    }
    changes = dict(changes)
    stored_as = changes.pop("stored_as", "float32")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **shape | changes))
    for weight in model.parameters():  # biases start at 0 and norms at 1, which would hide a mistake in either
        weight += 0.1 * torch.randn_like(weight)
    prompts = [np.random.default_rng(size).integers(1, 256, size).tolist() for size in (9, 1, 40, 3, 300)]
    with tempfile.TemporaryDirectory() as folder:
        model.to(getattr(torch, stored_as)).save_pretrained(folder, max_shard_size="200KB")
        write_tokenizer(Path(folder))
        return compare(folder, runner, prompts, 16, stages)


def sentence_embeddings(folder, texts):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModel.from_pretrained(folder),
    )
    means = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in texts]
    return [(mean / mean.norm()).tolist() for mean in means]


def main():
    """Reads calls of the functions above, one a line, and answers each on a line."""
    torch.set_grad_enabled(False)
    functions = {function.__name__: function for function in (real_model, random_model, sentence_embeddings)}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = functions[name](*arguments)
        except Exception as error:
            traceback.print_exc()
            answer = {"error": repr(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
