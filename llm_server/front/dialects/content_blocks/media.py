"""Images, files and sound in a conversation, as parts of a chat message."""

from dataclasses import dataclass

from llm_server.front.dialects.content_blocks.fields import without_nulls
from llm_server.protocol.errors import bad_field
from llm_server.protocol.history import notice
from llm_server.protocol.jsonio import Json


@dataclass(frozen=True, slots=True)
class Media:
    """Reads attachments. One that the model cannot be shown is refused only in the user's newest message.

    Anywhere else the model gets a notice, since a client cannot take something out of its own history.
    """

    allows_urls: bool
    is_newest: bool = False

    def unusable(self, what: str, field: str, problem: str) -> str:
        if self.is_newest:
            raise bad_field(field, problem)
        return notice(f"{what} was left out, since this server cannot show it to you")

    def image(self, url: str, field: str, detail: str | None = None) -> str | Json:
        if not self.allows_urls and not url.startswith("data:"):
            problem = "links to an image. Send the image itself, or ask the admin to set allow_media_urls"
            return self.unusable("A linked image", field, problem)
        return {"type": "image_url", "image_url": without_nulls(url=url, detail=detail)}

    def elsewhere(self, what: str, field: str) -> str:
        """Stands in for a file that is given by its id or its address."""
        return self.unusable(what, field, "names a file that this server does not have. Send the file itself")


def file_part(data: str, name: str | None = None) -> Json:
    """`data` is base64, bare or in a data: URL. The gateway puts the file's text in its place."""
    return {"type": "file", "file": without_nulls(file_data=data, filename=name)}
