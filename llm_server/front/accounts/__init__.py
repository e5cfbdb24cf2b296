"""Managed keys, quotas, bans and usage, as the front applies and serves them."""

from flask import Flask


def register(app: Flask) -> None:
    pass
