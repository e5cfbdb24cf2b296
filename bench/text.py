"""What the simulated engine writes: each token is a function of the whole prompt and of its position."""

from zlib import crc32

TOKEN_LENGTH = 4


def prompt_of(messages):
    return "".join(f"<{message['role']}>{message['content']}" for message in messages).encode()


def token_at(seed, position):
    return b" %03x" % (crc32(b"%d" % position, seed) & 0xFFF)


def expected_text(messages, tokens):
    seed = crc32(prompt_of(messages))
    return b"".join(token_at(seed, position) for position in range(tokens)).decode()
