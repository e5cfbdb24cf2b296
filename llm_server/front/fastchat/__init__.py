"""The proxy as a FastChat controller and worker."""

from flask import Flask


def register(app: Flask) -> None:
    pass
