"""whisper.cpp's server. It has one model, which it does not name, and takes one request at a time."""

from collections.abc import Callable, Generator, Sequence

from llm_server.backends.base import Adapter, Description
from llm_server.backends.forms import encode_form
from llm_server.backends.statuses import NO_SUCH_ROUTE, probe
from llm_server.backends.transport import Transport
from llm_server.protocol.endpoints import ENDPOINTS, Kind, not_served
from llm_server.protocol.errors import MalformedOutput, bad_field
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Upload
from llm_server.settings.model import Backend

TITLE = b"<title>Whisper.cpp Server</title>"
DEFAULT_MODEL = "whisper-1"  # the name that OpenAI's clients send
_USUAL_PATHS = ("/inference", "/v1/audio/transcriptions", "/audio/transcriptions")
# Its other fields include paths on the server, and the number of decoders to allocate.
_FIELDS = ("language", "prompt", "response_format", "temperature")


class WhisperCppAdapter(Adapter):
    def __init__(self, config: Backend, transport: Transport) -> None:
        super().__init__(config, transport)
        self._path: str | None = None

    def _find_path(self) -> str:
        """Its --inference-path, which it does not tell. An empty request is refused there, and not found elsewhere."""
        for path in (*_USUAL_PATHS, *([""] if self.transport.target("").startswith("/") else [])):
            if probe(self.transport, path, "POST") not in NO_SUCH_ROUTE:
                return path
        raise MalformedOutput("add its --inference-path to its backend_url, and set `mode: whisper.cpp`")

    def describe(self) -> Description:
        if self._path is None:
            self._path = self._find_path()
        if self._path:
            self.transport.read("/health")
        else:
            probe(self.transport, "")  # any answer shows that it lives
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
        reply = b"".join(self.transport.stream(self._path or "", form, reuse=False, on_media_type=on_media_type))
        if reply.startswith(b'{"error":"failed to read audio'):  # with status 200
            raise bad_field("file", "is not audio that whisper.cpp can read. Send WAV, MP3 or FLAC")
        yield reply
