"""A pseudo-terminal whose output is shown on our stderr, and whose end is kept."""

import os
import re
import sys
import termios
import threading
from contextlib import suppress

_KEPT = 16_384
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class CopiedTerminal:
    def __enter__(self) -> "CopiedTerminal":
        self._ours, self.fd = os.openpty()
        self._tail = b""
        with suppress(termios.error):
            termios.tcsetwinsize(self.fd, termios.tcgetwinsize(sys.stderr))
        self._copier = threading.Thread(target=self._copy, daemon=True)
        self._copier.start()
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self.fd)
        self._copier.join(timeout=2)
        os.close(self._ours)

    def _copy(self) -> None:
        with suppress(OSError):  # EIO once the other end is closed
            while data := os.read(self._ours, 65_536):
                self._tail = (self._tail + data)[-_KEPT:]
                os.write(sys.stderr.fileno(), data)

    def text(self) -> str:
        return _ESCAPES.sub("", self._tail.decode(errors="replace")).replace("\r", "\n")
