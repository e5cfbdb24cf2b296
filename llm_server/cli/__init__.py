"""The `llm-server` command."""

import gc
import importlib
import sys
from types import MappingProxyType, ModuleType

import click

# Command -> its module, and its line in `--help`. A module is imported only when its command runs, so that each
# process loads only what it uses, and gevent can patch first.
COMMANDS = MappingProxyType(
    {
        "serve": ("serve", "Run everything on this machine."),
        "web": ("roles", "Run a web front alone."),
        "daemon": ("roles", "Run a daemon alone, which calls the backends."),
        "join": ("join", "Offer this machine's engine to a proxy, by dialling out."),
        "check": ("config", "Check the config file."),
        "init": ("config", "Write a starter config file."),
        "import": ("importing.command", "Print our config for a LiteLLM or llama-swap file."),
        "status": ("status", "Show backends, slots, the queue and top clients."),
        "drain": ("backends", "Give a backend no new requests."),
        "resume": ("backends", "Give a drained backend requests again."),
        "join-tokens": ("backends", "Make, list and revoke the tokens with which engines join."),
        "plan": ("plan", "Say what limits the site, and whether another engine would help."),
        "keys": ("keys", "Make, list, change, rotate and revoke clients' keys."),
        "groups": ("groups", "Make, list, change and remove groups of keys."),
        "users": ("groups", "List the people behind the keys, and link them."),
        "audit": ("audit", "Show who changed what, and when."),
        "usage": ("usage", "Show requests, tokens and errors."),
        "batch": ("batch", "Run many requests from a JSONL file."),
        "backup": ("backup", "Write keys, groups, bans and usage to a file."),
        "restore": ("backup", "Merge a backup into the records."),
        "engine": ("engine", "Serve a model with the bundled engine."),
    }
)


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        found = vars(_load(f"{__name__}.{COMMANDS[cmd_name][0]}")).values()
        return next(each for each in found if isinstance(each, click.Command) and each.name == cmd_name)


def _load(module: str) -> ModuleType:
    """Imports it out of the garbage collector's sight, which would walk its objects again and again, and at exit."""
    if module not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(module)
        finally:
            gc.freeze()
            gc.enable()
    return sys.modules[module]


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="llm-server")
def main() -> None:
    """Share a few self-hosted LLM engines among many people."""
