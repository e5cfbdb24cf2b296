"""Takes a file from the socket to the folder, a piece at a time."""

import contextlib
import dataclasses
import io
import time
from typing import IO, Any, cast

import gevent
from gunicorn.http.errors import ParseException
from werkzeug.datastructures import MultiDict

from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.server.bodies import read_coding, read_form
from llm_server.server.context import RequestContext
from llm_server.settings.model import MEGABYTE, Settings
from llm_server.tasks.batches import storage
from llm_server.tasks.batches.service import Batches
from llm_server.tasks.records import File
from llm_server.tasks.service import Tasks

LONGEST_SECONDS = 3600
FORM_BYTES = 2**16  # for what surrounds the file
WRITE_BYTES = 2**19
MAX_FILENAME = 255


def receive_file(context: RequestContext, batches: Batches) -> File:
    """Stores the uploaded file. Room is set aside first, so that uploads cannot exceed it together."""
    settings, caller, now = context.settings, context.caller, int(time.time())
    read_coding(context.environ.get("HTTP_CONTENT_ENCODING", ""), accepted=())
    most = int(settings.batches.max_file_mb * MEGABYTE)
    declared = int(context.environ.get("CONTENT_LENGTH") or most)
    if declared > most + FORM_BYTES:
        raise _too_large(settings)
    name = File.new_id()
    reserved = File(
        id=name,
        client=caller.owner.client,
        user=caller.owner.user,
        created=now,
        kept_until=now + LONGEST_SECONDS,
        bytes=declared,
        path=name,
    )
    storage.add(batches.records, reserved, settings)
    try:
        return _fill(context, batches, reserved, most)
    except BaseException:
        with contextlib.suppress(RecordsUnavailable, OSError):  # then it expires
            batches.folder.remove(name)
            if stored := batches.records.get(File, name):
                batches.tasks.remove(stored)
        raise


def _fill(context: RequestContext, batches: Batches, reserved: File, most: int) -> File:
    settings = context.settings
    source = _Source(context.environ["wsgi.input"], most + FORM_BYTES, settings)
    sink = _Sink(batches.tasks, reserved.path)
    slow = ApiError(408, f"The upload took over {LONGEST_SECONDS} s.", "slow_client")
    with gevent.Timeout(LONGEST_SECONDS, slow):
        content_type = context.environ.get("CONTENT_TYPE", "")
        fields, files = read_form(cast(IO[bytes], source), content_type, lambda: cast(IO[bytes], sink))
    if [name for name, _ in files.items(multi=True)] != ["file"]:
        raise bad_field("file", "must be the form's one file, as in `curl -F purpose=batch -F file=@requests.jsonl`")
    if sink.size > most:
        raise _too_large(settings)
    if fields.get("purpose") != "batch":
        raise bad_field("purpose", "must be batch, since this server keeps files for nothing else")
    whole = {
        "bytes": sink.size,
        "filename": (files["file"].filename or "")[:MAX_FILENAME],
        "purpose": "batch",
        "kept_until": reserved.created + _kept_seconds(fields, settings),
    }
    sink.save(durably=True)
    stored = batches.records.change(File, reserved.id, lambda file: dataclasses.replace(file, **cast(Any, whole)))
    if stored is None:
        raise RecordsUnavailable
    return stored


def _kept_seconds(fields: MultiDict[str, str], settings: Settings) -> int:
    name = "expires_after[seconds]"
    return storage.kept_seconds(settings, fields.get(name, 0, int) if name in fields else None, name)


class _Source:
    """The request's body, up to a limit."""

    def __init__(self, body: IO[bytes], most: int, settings: Settings) -> None:
        self._body = body
        self._left = most
        self._settings = settings

    def read(self, size: int) -> bytes:
        try:
            piece = self._body.read(size)
        except TimeoutError:
            message = f"The upload stalled for {self._settings.timeouts.client:g} s (timeouts.client)."
            raise ApiError(408, message, "slow_client") from None
        except (OSError, ValueError, ParseException):  # the last quotes the body, so it must not be logged
            raise ApiError(400, "The upload was cut short or is badly framed.", "invalid_body") from None
        self._left -= len(piece)
        if self._left < 0:
            raise _too_large(self._settings)
        gevent.sleep(0)
        return piece


class _Sink(io.IOBase):
    def __init__(self, tasks: Tasks, path: str) -> None:
        self.size = 0
        self._tasks = tasks
        self._path = path
        self._unsaved = b""

    def write(self, data: bytes) -> None:
        self._unsaved += data
        self.size += len(data)
        if len(self._unsaved) >= WRITE_BYTES:
            self.save(durably=False)

    def save(self, durably: bool) -> None:
        data, self._unsaved = self._unsaved, b""
        try:
            self._tasks.folder.write(self._path, self.size - len(data), data, durably)
        except OSError as error:
            raise self._tasks.fault(error) from None

    def seek(self, offset: int, whence: int = 0) -> int:
        """The parser rewinds a file that it has finished."""
        return 0


def _too_large(settings: Settings) -> ApiError:
    message = f"The file is over {settings.batches.max_file_mb:g} MB (batches.max_file_mb). Split it."
    return ApiError(413, message, "too_large")
