"""whisper.cpp's server. It has one model, which it does not name, and takes one request at a time."""

from collections.abc import Callable, Generator, Sequence

from llm_server.backends.base import Adapter, Description
from llm_server.backends.forms import encode_form
from llm_server.protocol.endpoints import ENDPOINTS, Kind, not_served
from llm_server.protocol.errors import bad_field
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Upload

TITLE = b"<title>Whisper.cpp Server</title>"
DEFAULT_MODEL = "whisper-1"  # the name that OpenAI's clients send
# Its other fields include paths on the server, and the number of decoders to allocate.
_FIELDS = ("language", "prompt", "response_format", "temperature")


class WhisperCppAdapter(Adapter):
    def describe(self) -> Description:
        self.transport.read("/health")
        names = list(self.config.models or [DEFAULT_MODEL])
        kinds = dict.fromkeys(names, ENDPOINTS["transcription"].model_kind)
        return Description("whisper.cpp", dict.fromkeys(names, 0), slots=1, continues=(), kinds=kinds)

    def stream(self, kind: Kind, body: Json) -> Generator[bytes, None, None]:
        raise not_served(kind, body["model"])

    def reply(self, kind: Kind, body: Json) -> Json:
        raise not_served(kind, body["model"])

    def send(
        self, kind: Kind, body: Json, uploads: Sequence[Upload], on_media_type: Callable[[str], None]
    ) -> Generator[bytes, None, None]:
        if ENDPOINTS[kind].model_kind != "transcription":
            raise not_served(kind, body["model"])
        fields = {"language": "auto", "translate": kind == "translation"}  # it would take any speech for English
        form = encode_form(fields | {name: body[name] for name in _FIELDS if body.get(name)}, uploads)
        reply = b"".join(self.transport.stream("/inference", form, reuse=False, on_media_type=on_media_type))
        if reply.startswith(b'{"error":"failed to read audio'):  # with status 200
            raise bad_field("file", "is not audio that whisper.cpp can read. Send WAV, MP3 or FLAC")
        yield reply
