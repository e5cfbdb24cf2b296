"""OpenAI's routes, with vLLM's /health and /tokenize."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from aiohttp import web

from llm_server.engine.errors import EngineError, InvalidRequest
from llm_server.engine.http.bodies import (
    Body,
    encode_embedding,
    read_body,
    read_embedding_request,
    read_flag,
    read_object,
    read_prompts,
    read_sampling,
    read_text,
)
from llm_server.engine.http.chat_prompts import chat_tokens
from llm_server.engine.http.failures import Failure
from llm_server.engine.http.service import Service, usage
from llm_server.engine.jobs import Output
from llm_server.engine.sampling import Sampling

DEFAULT_COMPLETION_TOKENS = 16


class Reply:
    """The shapes of one chat or completion reply."""

    def __init__(self, model: str, is_chat: bool, echo: str = "") -> None:
        self._is_chat = is_chat
        self._echo = echo
        prefix = "chatcmpl" if is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self, output: Output) -> Body:
        message = {"role": "assistant", "content": output.text}
        content = {"message": message} if self._is_chat else {"text": self._echo + output.text}
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": [_choice(content, output)], "usage": usage(output)}

    async def chunks(self, outputs: AsyncIterator[Output], include_usage: bool) -> AsyncGenerator[Body, None]:
        head = {**self._head, "object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        role, echo = {"role": "assistant"}, self._echo
        async for output in outputs:
            content: Body = (
                {"delta": {**role, "content": output.text}} if self._is_chat else {"text": echo + output.text}
            )
            role, echo = {}, ""
            yield {**head, "choices": [_choice(content, output)]}
            if output.finish_reason and include_usage:
                yield {**head, "choices": [], "usage": usage(output)}


def _choice(content: Body, output: Output) -> Body:
    return {"index": 0, **content, "logprobs": None, "finish_reason": output.finish_reason}


def _event(data: Body) -> bytes:
    return b"data: %s\n\n" % json.dumps(data, separators=(",", ":"), ensure_ascii=False).encode()


class OpenAIRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._card = service.engine.card

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self.health),
            web.get("/v1/models", self.models),
            web.get("/v1/models/{name:.+}", self.model),
            web.post("/v1/chat/completions", self.chat),
            web.post("/v1/completions", self.complete),
            web.post("/v1/embeddings", self.embeddings),
            web.post("/tokenize", self.tokenize),
        ]

    async def health(self, request: web.Request) -> web.Response:
        self._service.engine.check_running()
        return web.json_response({"status": "ok"})

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(map(self._describe, self._service.model_names))})

    async def model(self, request: web.Request) -> web.Response:
        return web.json_response(self._describe(self._model_name({"model": request.match_info["name"]})))

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        reply, sampling = Reply(self._model_name(body), is_chat=True), read_sampling(body, None)
        tokens = await self._service.accept(await asyncio.to_thread(chat_tokens, self._card, body), sampling)
        return await self._answer(request, body, tokens, sampling, reply)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        model, sampling = self._model_name(body), read_sampling(body, DEFAULT_COMPLETION_TOKENS)
        prompt, *more = read_prompts(body, "prompt")
        if more:
            raise InvalidRequest("This engine takes one prompt a request. Send each by itself.", "prompt")
        tokens = await self._service.accept(prompt, sampling)
        echo = ""
        if read_flag(body, "echo", False):
            echo = prompt if isinstance(prompt, str) else self._card.vocabulary.decode(tokens)
        return await self._answer(request, body, tokens, sampling, Reply(model, is_chat=False, echo=echo))

    async def embeddings(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        model, (inputs, as_base64) = self._model_name(body), read_embedding_request(body)
        vectors, tokens = await self._service.embed(inputs)
        if body.get("dimensions", size := len(vectors[0])) != size:
            raise InvalidRequest(
                f"This model's embeddings have {size} dimensions. Leave `dimensions` out.", "dimensions"
            )
        data = [
            {"object": "embedding", "index": index, "embedding": encode_embedding(vector, as_base64)}
            for index, vector in enumerate(vectors)
        ]
        counts = {"prompt_tokens": tokens, "total_tokens": tokens}
        return web.json_response({"object": "list", "model": model, "data": data, "usage": counts})

    async def tokenize(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        if "messages" in body:
            tokens = await asyncio.to_thread(chat_tokens, self._card, body)
        else:
            text, add_special_tokens = read_text(body, "prompt"), read_flag(body, "add_special_tokens", True)
            tokens = await asyncio.to_thread(self._card.vocabulary.encode, text, add_special_tokens)
        return web.json_response({"count": len(tokens), "max_model_len": self._card.context_length, "tokens": tokens})

    async def _answer(
        self, request: web.Request, body: Body, tokens: list[int], sampling: Sampling, reply: Reply
    ) -> web.StreamResponse:
        if not read_flag(body, "stream", False):
            return web.json_response(reply.whole(await self._service.generate_whole(tokens, sampling)))
        include_usage = read_flag(read_object(body, "stream_options"), "include_usage", False)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        await response.prepare(request)
        try:
            async with aclosing(self._service.engine.generate(tokens, sampling)) as outputs:
                async for chunk in reply.chunks(outputs, include_usage):
                    await response.write(_event(chunk))
        except EngineError as error:
            await response.write(_event(Failure.of(error).for_openai()))
        else:
            await response.write(b"data: [DONE]\n\n")
        return response

    def _model_name(self, body: Body) -> str:
        names = self._service.model_names
        name: str = body.get("model") or names[0]
        if name not in names:
            raise InvalidRequest(f"Unknown model. This engine serves {', '.join(names)}.", "model", "model_not_found")
        return name

    def _describe(self, name: str) -> Body:
        return {
            "id": name,
            "object": "model",
            "created": self._service.started,
            "owned_by": "llm-server",
            "max_model_len": self._card.context_length,
            "slots": self._service.engine.options.slots,
        }
