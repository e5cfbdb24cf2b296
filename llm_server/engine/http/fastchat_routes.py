"""The routes of a FastChat model worker."""

import asyncio
import json
from contextlib import aclosing, suppress

from aiohttp import web

from llm_server.engine.errors import EngineError, InvalidRequest
from llm_server.engine.http.bodies import (
    Body,
    encode_embedding,
    read_body,
    read_embedding_request,
    read_flag,
    read_sampling,
    read_text,
)
from llm_server.engine.http.failures import Failure
from llm_server.engine.http.service import Service, usage
from llm_server.engine.jobs import Output
from llm_server.engine.sampling import Sampling

DEFAULT_NEW_TOKENS = 256
# FastChat's API server gives up after 100 silent seconds, and skips an empty frame.
KEEP_ALIVE_SECONDS = 30


class FastChatRoutes:
    def __init__(self, service: Service, conversation: Body) -> None:
        self._service = service
        self._conversation = conversation

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/worker_generate_stream", self.generate_stream),
            web.post("/worker_generate", self.generate),
            web.post("/worker_get_embeddings", self.embeddings),
            web.post("/worker_get_status", self.status),
            web.post("/worker_get_conv_template", self.conversation),
            web.post("/count_token", self.count_tokens),
            web.post("/model_details", self.details),
        ]

    async def generate_stream(self, request: web.Request) -> web.StreamResponse:
        await request.read()  # a body that is too large is refused before the 200
        response = web.StreamResponse()
        await response.prepare(request)
        keep_alive = asyncio.create_task(_keep_alive(response))
        try:
            tokens, sampling, text = await self._read_generation(request)
            async with aclosing(self._service.engine.generate(tokens, sampling)) as outputs:
                async for output in outputs:
                    text += output.text
                    await _send(response, _frame(text, output))
        except (InvalidRequest, EngineError) as error:
            await _send(response, Failure.of(error).for_fastchat())
        finally:
            keep_alive.cancel()
        return response

    async def generate(self, request: web.Request) -> web.Response:
        tokens, sampling, echo = await self._read_generation(request)
        output = await self._service.generate_whole(tokens, sampling)
        return web.json_response(_frame(echo + output.text, output))

    async def embeddings(self, request: web.Request) -> web.Response:
        inputs, as_base64 = read_embedding_request(await read_body(request))
        vectors, tokens = await self._service.embed(inputs)
        return web.json_response({"embedding": [encode_embedding(v, as_base64) for v in vectors], "token_num": tokens})

    async def status(self, request: web.Request) -> web.Response:
        return web.json_response(self._service.status())

    async def conversation(self, request: web.Request) -> web.Response:
        return web.json_response({"conv": self._conversation})

    async def count_tokens(self, request: web.Request) -> web.Response:
        prompt = read_text(await read_body(request), "prompt")
        tokens = await asyncio.to_thread(self._service.engine.card.vocabulary.encode, prompt)
        return web.json_response({"count": len(tokens), "error_code": 0})

    async def details(self, request: web.Request) -> web.Response:
        return web.json_response({"context_length": self._service.engine.card.context_length})

    async def _read_generation(self, request: web.Request) -> tuple[list[int], Sampling, str]:
        """The prompt's tokens, the sampling, and the text that the reply starts with."""
        body = await read_body(request)
        prompt, sampling = read_text(body, "prompt"), read_sampling(body, DEFAULT_NEW_TOKENS)
        return await self._service.accept(prompt, sampling), sampling, prompt if read_flag(body, "echo", True) else ""


def _frame(text: str, output: Output) -> Body:
    return {"text": text, "error_code": 0, "usage": usage(output), "finish_reason": output.finish_reason}


async def _send(response: web.StreamResponse, frame: Body) -> None:
    await response.write(json.dumps(frame).encode() + b"\0")


async def _keep_alive(response: web.StreamResponse) -> None:
    with suppress(ConnectionError):
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            await response.write(b"\0")
