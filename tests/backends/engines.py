"""Scripted engines, one per protocol. Each counts " 0", " 1", ... and carries on from a partial reply."""

import json
import re

from tests.support.scripted import ScriptedBackend

CONTEXT = 50_000
CHATML = {
    "name": "chatml",
    "system_template": "<|im_start|>system\n{system_message}",
    "system_message": "",
    "roles": ["<|im_start|>user", "<|im_start|>assistant"],
    "messages": [],
    "offset": 0,
    "sep_style": 9,
    "sep": "<|im_end|>",
    "sep2": None,
    "stop_str": "<|endoftext|>",
    "stop_token_ids": [2],
}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)


def encoded(frame, end=b"\0"):
    return json.dumps(frame, ensure_ascii=False).encode() + end


class Engine(ScriptedBackend):
    """`say` sends tokens and `finish` ends a reply, in the engine's own protocol."""

    name = ""
    reports_usage = True

    def __init__(self, model=None):
        self.model = model or self.name
        super().__init__((self.model,), context=CONTEXT)

    def entry(self, **more):
        """No `mode`: every engine here is recognised by itself."""
        return {"backend_url": self.url, **more}

    def forget(self):
        super().forget()
        self.script = self.count
        self.routes = self.own_routes()

    def count(self, call):
        self.say_numbers(call, self.length(call))
        self.finish(call, "length")

    def say_numbers(self, call, how_many):
        for number in range(call.counted_so_far, call.counted_so_far + how_many):
            self.say(call, f" {number}")

    def say(self, call, token):
        call.tokens = [*self.said(call), token]
        self.send(call)

    def said(self, call):
        return getattr(call, "tokens", [])

    def usage(self, call):
        return 7 + call.counted_so_far, len(self.said(call))


class OpenAI(Engine):
    name = "openai"

    def own_routes(self):
        return {"/v1/models": lambda call: call.json({"data": [{"id": self.model, "owned_by": "llamacpp"}]})}

    def length(self, call):
        return call.body["max_tokens"]

    def send(self, call):
        call.send(call.tokens[-1], **({"role": "assistant"} if len(call.tokens) == 1 else {}))

    def finish(self, call, reason):
        call.send(finish=reason)
        call.send_usage(*self.usage(call))
        call.end()

    def refuse(self, call, message):
        call.json({"error": {"message": message}}, 400)

    def embed(self, call, vectors):
        data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        call.json({"data": data, "usage": {"prompt_tokens": 7, "total_tokens": 7}})


class Ollama(Engine):
    name = "ollama"

    def entry(self, **more):
        return super().entry(continues_replies=True, **more)

    def own_routes(self):
        name = f"{self.model}:latest"
        return {
            "/": lambda call: call.json(b"Ollama is running"),
            "/v1/models": lambda call: call.json({"data": [{"id": name, "owned_by": "somebody"}]}),
            "/api/tags": lambda call: call.json({"models": [{"name": name, "digest": "1"}]}),
            "/api/ps": lambda call: call.json({"models": [{"name": name, "context_length": CONTEXT}]}),
            "/api/show": lambda call: call.json({}),
        }

    def length(self, call):
        return call.body["options"]["num_predict"]

    def frame(self, call, text, **more):
        part = {"message": {"role": "assistant", "content": text}} if call.is_chat else {"response": text}
        return encoded({**part, "done": False, **more}, b"\n")

    def send(self, call):
        call.write(self.frame(call, call.tokens[-1]))

    def finish(self, call, reason):
        prompt, generated = self.usage(call)
        call.write(self.frame(call, "", done=True, done_reason=reason, prompt_eval_count=prompt, eval_count=generated))
        call.end(marker=False)

    def refuse(self, call, message):
        call.json({"error": message}, 400)

    def embed(self, call, vectors):
        call.json({"embeddings": vectors, "prompt_eval_count": 7})


class FastChat(Engine):
    """As the plain worker does, it sends every second token and counts from 0."""

    name = "fastchat"

    def own_routes(self):
        return {
            "/worker_get_status": lambda call: call.json({"model_names": [self.model], "queue_length": 0}),
            "/model_details": lambda call: call.json({"context_length": CONTEXT}),
            "/worker_get_conv_template": lambda call: call.json({"conv": CHATML}),
            "/count_token": lambda call: call.json({"count": len(re.findall(r"\S+|\n", call.body["prompt"]))}),
        }

    def length(self, call):
        return call.body["max_new_tokens"]

    def frame(self, call, reason):
        prompt, generated = self.usage(call)
        usage = {"prompt_tokens": prompt, "completion_tokens": generated - 1}
        return encoded({"text": "".join(call.tokens), "error_code": 0, "usage": usage, "finish_reason": reason})

    def send(self, call):
        if len(call.tokens) % 2:
            call.write(self.frame(call, None))

    def finish(self, call, reason):
        call.write(self.frame(call, reason))
        call.end(marker=False)

    def refuse(self, call, message):
        call.write(encoded({"text": message, "error_code": 40302}))
        call.end(marker=False)

    def embed(self, call, vectors):
        call.json({"embedding": vectors, "token_num": 7})


class VllmDemo(Engine):
    name = "vllm-demo"
    reports_usage = False

    def entry(self, **more):
        return super().entry(models=[self.model], chat_template=TEMPLATE, **more)

    def own_routes(self):
        return {
            "/health": lambda call: call.json(b""),
            "/worker_get_status": lambda call: call.json({"detail": "Not Found"}, 404),
            "/generate": self._generate,
        }

    def _generate(self, call):
        if not call.body:
            call.json({"detail": "Method Not Allowed"}, 405)
            return
        self.calls.append(call)
        self.script(call)

    def length(self, call):
        return call.body["max_tokens"]

    def send(self, call):
        call.write(encoded({"text": [call.body["prompt"] + "".join(call.tokens)]}))

    def finish(self, call, reason):
        call.end(marker=False)

    def refuse(self, call, message):
        call.json({"detail": message}, 400)


ENGINES = (OpenAI, Ollama, FastChat, VllmDemo)
