"""Makes an engine's error message fit to keep. Engines quote prompts and replies in them."""

import re

LONGEST_MESSAGE = 300
SHARED_RUN = 12  # bytes; a shorter run is as likely to be the same words by chance
BYTES_SEARCHED = 2**25  # over all the runs of one message
MOST_SHORT_STRINGS = 200
GAP = "…"

# What follows these is a dump of the request, or of output that the front may never have seen.
_DUMP = re.compile(r"(\{|\bat pos \d+:|\b(?:last read|input|output|prompt|content|text|got)s?\s*[:=]).*", re.I | re.S)
_QUOTED = re.compile(r"""(?<!\w)(['"`])(.*?)(?:\1(?!\w)|$)""", re.S)
_ESCAPES = re.compile(r"(\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2})+")
_IDENTIFIER = re.compile(r"[A-Za-z_][\w.]{0,39}", re.ASCII)
_SHORT_STRING = re.compile(rb'[:\[,] ?"([^"\\]{2,%d})"(?=[,\]}])' % (SHARED_RUN - 1))


def without_quotations(message: str, body: bytes, reply: str) -> str:
    """`message`, less what it quotes or shares with a request's JSON or the reply so far."""
    private = body + reply.encode("utf-8", "replace")

    def unquote(match: re.Match[str]) -> str:
        is_harmless = _IDENTIFIER.fullmatch(match[2]) and match[2].encode() not in private
        return match[0] if is_harmless else GAP

    text = _DUMP.sub(lambda match: f"{match[1].strip('{')} {GAP}".lstrip(), message[:LONGEST_MESSAGE])
    kept = _ESCAPES.sub(GAP, _QUOTED.sub(unquote, text)).encode("utf-8", "replace")
    stride = 1 + len(kept) * len(private) // BYTES_SEARCHED
    if stride > SHARED_RUN:
        return "The message was not kept, since the request is too large to compare it with."
    masked = bytearray(kept)
    for start in range(0, len(kept) - SHARED_RUN + 1, stride):
        if kept[start : start + SHARED_RUN] in private:
            first, end = max(0, start - stride + 1), min(len(kept), start + SHARED_RUN + stride - 1)
            masked[first:end] = bytes(end - first)
    for value in list(dict.fromkeys(_SHORT_STRING.findall(body)))[-MOST_SHORT_STRINGS:]:
        for match in re.finditer(rb"(?<!\w)%b(?!\w)" % re.escape(value), kept):
            masked[match.start() : match.end()] = bytes(len(value))
    return re.sub(r"\S*\x00+\S*", GAP, masked.decode("utf-8", "ignore"))
