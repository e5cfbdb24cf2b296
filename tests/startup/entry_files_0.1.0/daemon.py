"""The daemon role: `python daemon.py [--config FILE]`."""

from llm_server.cli.roles import daemon

if __name__ == "__main__":
    daemon()
