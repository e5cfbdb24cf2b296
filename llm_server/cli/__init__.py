"""The `llm-server` command."""

import importlib
from types import MappingProxyType

import click

# Command -> its module. Each is imported on demand, so a role loads only what it uses, and gevent can patch first.
COMMANDS = MappingProxyType(
    {
        "serve": "serve",
        "web": "roles",
        "daemon": "roles",
        "check": "config",
        "init": "config",
        "status": "status",
        "keys": "keys",
        "groups": "groups",
        "users": "groups",
        "usage": "usage",
        "batch": "batch",
        "backup": "backup",
        "restore": "backup",
        "engine": "engine",
    }
)


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{COMMANDS[cmd_name]}"), cmd_name)
        return command


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="llm-server")
def main() -> None:
    """Share a few self-hosted LLM engines among many people."""
