"""The synchronous engine: requests join and leave between steps, and each step is one forward pass."""

import logging
from collections.abc import Callable
from pathlib import Path

from llm_server.engine.errors import EngineError, InvalidRequest
from llm_server.engine.jobs import Embedding, Generation, Job, Output
from llm_server.engine.model_card import ModelCard, Prompt
from llm_server.engine.model_files import find_model
from llm_server.engine.options import EngineOptions
from llm_server.engine.pooling import read_pooling
from llm_server.engine.runners.interface import Floats, Piece, Runner
from llm_server.engine.runners.loading import load_runner
from llm_server.engine.sampling import Sampling
from llm_server.engine.scheduler import Scheduler

log = logging.getLogger(__name__)


class Engine:
    """Loads the model when it is made. Use it from one thread at a time."""

    def __init__(self, options: EngineOptions, _load: Callable[[Path, str], Runner] = load_runner) -> None:
        folder = find_model(options.model)
        self._pooling = read_pooling(folder)
        self.runner = _load(folder, options.runner)
        self.card = ModelCard.read(folder, self.runner, options.token_budget)
        self._scheduler = Scheduler(options.slots, options.token_budget, self.runner.prefill_tokens)

    @property
    def queue_length(self) -> int:
        """Requests that are running or waiting."""
        return len(self._scheduler)

    def add_request(self, prompt: Prompt, sampling: Sampling | None, request_id: str) -> None:
        """Queue text or token ids. With None as `sampling`, the request's one output is its embedding."""
        if request_id in self._scheduler:
            raise InvalidRequest("A request with this id is still running. Give each its own id.", "request_id")
        tokens = self.card.accept(prompt, sampling)
        if sampling:
            self._scheduler.add(Generation(request_id, tokens, sampling, self.card))
        else:
            self._scheduler.add(Embedding(request_id, tokens, self._pooling))

    def abort(self, request_id: str) -> None:
        """Forget a request and free its cache. An unknown or finished id is ignored."""
        self._scheduler.remove(request_id)

    def step(self) -> list[Output]:
        """Advance every running request. One that fails ends with the finish reason "error"; the engine goes on."""
        batch = {job: job.next_piece(size) for job, size in self._scheduler.plan()}
        outputs = self._run(batch) if batch else []
        for output in outputs:
            if output.finish_reason:
                self._scheduler.remove(output.request_id)
        return outputs

    def _run(self, batch: dict[Job, Piece]) -> list[Output]:
        try:
            results = self.runner.forward(list(batch.values()))
        except Exception as error:
            log.exception("A step failed, and with it %d requests", len(batch))
            return [_failure(job, error) for job in batch]
        outputs = (_record(job, piece, result) for (job, piece), result in zip(batch.items(), results, strict=True))
        return [output for output in outputs if output]


def _record(job: Job, piece: Piece, result: Floats | None) -> Output | None:
    try:
        return job.record(piece, result)
    except Exception as error:
        log.error("A request failed with %s", type(error).__name__)  # the message may quote the reply
        return _failure(job, error)


def _failure(job: Job, error: Exception) -> Output:
    reason = str(error) if isinstance(error, EngineError) else f"The model failed with {type(error).__name__}."
    return job.output(finish_reason="error", error=reason)
