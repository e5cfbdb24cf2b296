import asyncio
import re
import subprocess
import sys
import threading
from contextlib import aclosing

import pytest

from llm_server.engine import AsyncEngine, Engine, EngineError, EngineOptions, InvalidRequest
from llm_server.engine.runners.numpy_runner import NumpyRunner
from tests.engine.helpers import greedy, run_alone, text_of
from tests.support.installs import CHAT_MODEL, REPOSITORY, model_folder

ENDLESS = greedy(None)


@pytest.fixture
def run(random_model):
    """Runs a scenario on an engine with one slot, so a request that is not really aborted blocks the next."""

    def run(scenario):
        async def main():
            async with AsyncEngine(EngineOptions(random_model, slots=1, token_budget=1_000_000)) as engine:
                return await asyncio.wait_for(scenario(engine), 20)

        return asyncio.run(main())

    return run


async def collect(outputs):
    return [output async for output in outputs]


def test_text_and_token_ids_give_what_the_core_gives(run, random_model):
    async def scenario(engine):
        return await asyncio.gather(*(collect(engine.generate(p, greedy(9), str(p))) for p in ("Hi", [72, 105])))

    from_text, from_ids = run(scenario)
    expected = text_of(run_alone(Engine(EngineOptions(random_model)), "Hi", greedy(9)))
    assert text_of(from_text) == text_of(from_ids) == expected
    assert {output.request_id for output in from_text} == {"Hi"}


def test_abort_ends_the_request_and_frees_its_id_at_once(run):
    async def scenario(engine):
        await engine.abort("unknown")
        first = engine.generate("Hi", ENDLESS, "a")
        await anext(first)
        with pytest.raises(InvalidRequest, match="still running"):
            await anext(engine.generate("Hi", ENDLESS, "a"))
        await engine.abort("a")
        second = await collect(engine.generate("Other", greedy(2), "a"))
        await engine.abort("a")
        assert [(output.prompt_tokens, output.completion_tokens) for output in second] == [(5, 1), (5, 2)]
        assert (await collect(first))[-1].finish_reason == "abort"

    run(scenario)


def test_a_request_can_be_aborted_before_it_reaches_the_core(run):
    async def scenario(engine):
        consumer = asyncio.create_task(collect(engine.generate("Hi", ENDLESS, "a")))
        await asyncio.sleep(0)
        await engine.abort("a")
        assert [output.finish_reason for output in await consumer] == ["abort"]
        assert len(await collect(engine.generate("Hi", greedy(2)))) == 2

    run(scenario)


@pytest.mark.parametrize("how", ["cancel", "close", "break"])
def test_a_consumer_that_leaves_aborts_its_request(run, how):
    async def scenario(engine):
        started = asyncio.Event()

        async def consume():
            if how == "close":
                async with aclosing(engine.generate("Hi", ENDLESS)) as outputs:
                    await anext(outputs)
                return started.set()
            async for _ in engine.generate("Hi", ENDLESS):
                started.set()
                if how == "break":
                    break
            return None

        consumer = asyncio.create_task(consume())
        await started.wait()
        consumer.cancel()
        assert len(await collect(engine.generate("Hi", greedy(2)))) == 2
        assert engine.queue_length == 0

    run(scenario)


def test_the_event_loop_runs_during_a_step(run, monkeypatch):
    in_step, loop_ran, forward = threading.Event(), threading.Event(), NumpyRunner.forward

    def waiting_forward(runner, pieces):
        in_step.set()
        assert loop_ran.wait(5)
        return forward(runner, pieces)

    monkeypatch.setattr(NumpyRunner, "forward", waiting_forward)

    async def scenario(engine):
        consumer = asyncio.create_task(collect(engine.generate("Hi", greedy(1))))
        await asyncio.to_thread(in_step.wait)
        loop_ran.set()
        assert (await consumer)[-1].finish_reason == "length"

    run(scenario)


def test_an_idle_engine_takes_no_steps(run, monkeypatch):
    steps, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: steps.append(1) or step(engine))

    async def scenario(engine):
        await collect(engine.generate("Hi", greedy(3)))
        await asyncio.sleep(0.2)

    run(scenario)
    assert len(steps) == 3


def test_a_failed_step_raises_in_its_consumer_and_the_engine_goes_on(run, monkeypatch):
    async def scenario(engine):
        with monkeypatch.context() as patch:
            patch.setattr(NumpyRunner, "forward", lambda runner, pieces: 1 / 0)
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                await collect(engine.generate("Hi", ENDLESS))
        assert len(await collect(engine.generate("Hi", greedy(2)))) == 2

    run(scenario)


def test_a_lost_core_fails_running_waiting_and_later_requests(run, monkeypatch):
    monkeypatch.setattr(Engine, "step", lambda engine: 1 / 0)

    async def scenario(engine):
        results = await asyncio.gather(
            collect(engine.generate("Hi", ENDLESS)), engine.embed("Hi"), return_exceptions=True
        )
        assert all(isinstance(result, EngineError) for result in results)
        with pytest.raises(EngineError, match="core was lost"):
            await engine.embed("Hi")

    run(scenario)


def test_use_outside_async_with_is_an_error(random_model):
    with pytest.raises(EngineError, match="async with"):
        asyncio.run(AsyncEngine(EngineOptions(random_model)).embed("Hi"))


@pytest.mark.slow
@pytest.mark.large
def test_the_documented_examples_run(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    examples = re.findall(r"(?s)```python\n(.*?)```", (REPOSITORY / "docs/bundled-engine.md").read_text())
    assert len(examples) == 2
    for example in examples:
        program = example.replace(CHAT_MODEL, str(model_folder()))
        assert "Paris" in subprocess.check_output([sys.executable, "-c", program], cwd=REPOSITORY, text=True)
