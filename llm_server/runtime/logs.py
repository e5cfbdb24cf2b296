"""Log lines, as text or JSON. Pass structured values as `extra={"fields": {...}}`."""

import json
import logging
import re
import time

_BARE_VALUE = re.compile(r"[\w./:@\[\]+-]+", re.ASCII)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        parts = [_timestamp(record), record.levelname, printable(record.getMessage())]
        for key, value in getattr(record, "fields", {}).items():
            needs_quotes = isinstance(value, str) and not _BARE_VALUE.fullmatch(value)
            parts.append(f"{key}={json.dumps(value) if needs_quotes else '-' if value is None else value}")
        return " ".join(parts) + (f"\n{self.formatException(record.exc_info)}" if record.exc_info else "")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _timestamp(record), "level": record.levelname, "message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def printable(text: str) -> str:
    """Escapes whatever could forge a line or steer a terminal. Model names and errors come from backends."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _timestamp(record: logging.LogRecord) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))


def configure(log_format: str) -> None:
    logging.logThreads = logging.logMultiprocessing = False  # never shown, and slow to find
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("llm_server").setLevel(logging.INFO)
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # its warnings quote what a backend sent
