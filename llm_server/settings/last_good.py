"""A copy of the config file as it was last accepted, for a process that starts while the file is refused."""

import contextlib
import hashlib
import logging
import os
from pathlib import Path

from llm_server.files import replacing

log = logging.getLogger(__name__)


class LastGood:
    """It may hold keys, so only its owner can read it. Each config file has its own copy in the data directory."""

    def __init__(self, data_dir: Path, config_path: Path) -> None:
        self.path = data_dir / f"last-good-{hashlib.sha256(os.fsencode(config_path)).hexdigest()[:12]}.yml"

    def read(self) -> bytes | None:
        try:
            return self.path.read_bytes()
        except OSError:
            return None

    def keep(self, raw: bytes) -> None:
        if raw == self.read():
            return
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self.path) as file:
                file.write(raw)
        except OSError as error:
            log.warning("Cannot keep a copy of the settings in %s: %s", self.path.parent, error.strerror)
            with contextlib.suppress(OSError):
                self.path.unlink()  # an older copy could bring back a removed key
