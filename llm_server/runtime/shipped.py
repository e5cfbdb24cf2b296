"""The manual, the example config and the deployment files, for messages that point to them."""

from pathlib import Path


def shipped(name: str) -> Path:
    """Where a file of the repository, such as "docs/README.md", is on this machine. pyproject.toml lists them."""
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "shipped_files"
    return (in_wheel if in_wheel.is_dir() else package.parent) / name
