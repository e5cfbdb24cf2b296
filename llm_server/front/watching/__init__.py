"""Pages, statistics and metrics."""

from flask import Flask


def register(app: Flask) -> None:
    pass
