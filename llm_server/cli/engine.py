"""`llm-server engine`: serve one model."""

import logging
import os
from pathlib import Path
from typing import Any, Literal

import click

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE_LIBRARIES = ("aiohttp", "huggingface_hub", "jinja2", "numpy", "safetensors", "tokenizers", "yarl")


@click.command(context_settings={"show_default": True})
@click.option("--model", default=DEFAULT_MODEL, metavar="NAME_OR_FOLDER", help="A Hugging Face model, or its folder.")
@click.option("--model-names", metavar="A,B", help="The names to serve it under.  [default: the model's own]")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", default=8401, type=click.IntRange(0, 65535), help="The port to listen on.")
@click.option("--key", envvar="LLM_SERVER_ENGINE_KEY", show_envvar=True, help="Require this key of every caller.")
@click.option("--no-key", is_flag=True, help="Serve anyone who can reach the port, even beyond loopback.")
@click.option("--slots", default=8, type=click.IntRange(min=1), help="Requests that run at once; others wait.")
@click.option("--token-budget", default=16384, help="Tokens in the KV cache, over all requests. Caps the context too.")
@click.option(
    "--runner",
    default="auto",
    type=click.Choice(["auto", "numpy", "transformers"]),
    help="auto takes numpy for a Llama-family model on a CPU, and transformers otherwise.",
)
@click.option(
    "--ray",
    "ray_address",
    is_flag=False,
    flag_value="local",
    metavar="[ADDRESS]",
    help="Run the model as a Ray actor: on the cluster at ADDRESS, or else on a private local Ray.",
)
@click.option(
    "--ray-workers",
    default=1,
    type=click.IntRange(1, 256),
    metavar="N",
    help="Split the model's layers over N Ray actors, each with its own part of the weights and the KV cache.",
)
@click.option(
    "--controller",
    metavar="URL",
    envvar="LLM_SERVER_ENGINE_CONTROLLER",
    show_envvar=True,
    help="Register with this proxy or FastChat controller. Give its key as in http://worker:KEY@host:8400.",
)
@click.option("--worker-address", metavar="URL", help="Where the controller finds this engine.  [default: its own]")
@click.option(
    "--heartbeat",
    "heartbeat_seconds",
    default=10.0,
    type=click.FloatRange(0.05, 3600),
    metavar="SECONDS",
    help="The time between heartbeats to the controller.",
)
@click.option(
    "--conv-template",
    default="chatml",
    metavar="NAME_OR_FILE",
    help="The prompt format for FastChat's clients: chatml, llama-2, mistral, vicuna_v1.1, zephyr, raw or a JSON file.",
)
def engine(
    model: str,
    model_names: str | None,
    runner: Literal["auto", "numpy", "transformers"],
    slots: int,
    token_budget: int,
    **server_options: Any,
) -> None:
    """Serve a model with the bundled engine, over OpenAI's and FastChat's routes."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        from llm_server.engine import EngineError, EngineOptions
        from llm_server.engine.http.server import ServerOptions, serve
    except ModuleNotFoundError as error:
        if error.name not in ENGINE_LIBRARIES:
            raise
        raise click.ClickException(
            "The bundled engine needs the `engine` extra. In the project's folder, run: pip install '.[engine]'"
        ) from error

    logging.basicConfig(format="%(message)s")
    logging.getLogger("llm_server.engine").setLevel(logging.INFO)
    # aiohttp would log the bytes of a malformed request, which may hold a key.
    logging.getLogger("aiohttp.server").addFilter(_is_not_about_malformed_http)
    if model == DEFAULT_MODEL:
        click.echo(f"{model} is a small model for trying things out. Pick another with --model.", err=True)
    try:
        serve(
            EngineOptions(model, runner, slots, token_budget),
            ServerOptions(model_names=_names(model_names, model), **server_options),
        )
    except EngineError as error:
        raise click.ClickException(str(error)) from error


def _names(listed: str | None, model: str) -> list[str]:
    names = dict.fromkeys(filter(None, map(str.strip, (listed or "").split(","))))
    folder = Path(model).expanduser()
    return list(names) or [folder.resolve().name if folder.is_dir() else model]


def _is_not_about_malformed_http(record: logging.LogRecord) -> bool:
    from aiohttp.http import HttpProcessingError

    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
