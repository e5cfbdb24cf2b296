"""A program that prints a PDF's text. It runs apart from the front, so that no file can stall or crash that.

It reads the file from its input. Its arguments are the most pages, characters, seconds and bytes of memory.
"""

import contextlib
import io
import logging
import os
import resource
import sys


def main() -> None:
    most_pages, most_characters, seconds, memory = map(int, sys.argv[1:])
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would put the file on the disk
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    logging.disable()
    import pypdf

    pages, size = pypdf.PdfReader(io.BytesIO(sys.stdin.buffer.read())).pages, 0
    for number, page in enumerate(pages):
        if number >= most_pages or size >= most_characters:
            sys.exit(1)
        if text := page.extract_text().strip()[:most_characters]:
            size += len(text)
            sys.stdout.buffer.write(f"{text}\n\n".encode(errors="replace"))
            sys.stdout.flush()  # what was read before a limit is still of use


if __name__ == "__main__":
    main()
