"""What a log means: findings, the root cause first, and none where nothing is recognised."""

import io
import signal
from typing import BinaryIO

from msgspec.structs import replace

from gpurig.diagnose.logs.ranking import rank
from gpurig.diagnose.logs.reading import BLOCK_SIZE, LogStream
from gpurig.diagnose.logs.scanner import Scanner
from gpurig.model.findings import Finding
from gpurig.model.machine import Machine

__all__ = ["BLOCK_SIZE", "Explainer", "explain_signal", "explain_stream", "explain_text"]

# What a shell prints for each; the signatures know a crash by these words.
_DEATHS: dict[int, str] = {
    signal.SIGILL: "Illegal instruction (SIGILL)",
    signal.SIGSEGV: "Segmentation fault (SIGSEGV)",
    signal.SIGBUS: "Bus error (SIGBUS)",
    signal.SIGABRT: "Aborted (SIGABRT)",
    signal.SIGKILL: "Killed (SIGKILL)",
}


class Explainer:
    """Reads one log as it arrives, perhaps over several streams, in constant memory."""

    def __init__(self) -> None:
        self._scanner = Scanner()
        self._streams: list[LogStream] = []

    def stream(self) -> LogStream:
        self._streams.append(LogStream(self._scanner.scan))
        return self._streams[-1]

    def findings(self, machine: Machine | None = None, *, signal_number: int | None = None) -> tuple[Finding, ...]:
        """Ends the streams. `signal_number` is what killed the program that wrote them."""
        if signal_number in _DEATHS:
            self.stream().feed(_DEATHS[signal_number].encode())
        for stream in self._streams:
            stream.close()
        return rank(self._scanner.hits, machine)


def explain_stream(
    file: BinaryIO, machine: Machine | None = None, *, signal_number: int | None = None
) -> tuple[Finding, ...]:
    explainer = Explainer()
    stream = explainer.stream()
    while data := file.read(BLOCK_SIZE):
        stream.feed(data)
    return explainer.findings(machine, signal_number=signal_number)


def explain_text(text: str, machine: Machine | None = None, *, signal_number: int | None = None) -> tuple[Finding, ...]:
    return explain_stream(io.BytesIO(text.encode(errors="replace")), machine, signal_number=signal_number)


def explain_signal(signal_number: int, machine: Machine | None = None) -> tuple[Finding, ...]:
    """A death without a word. Empty for a signal that someone sent on purpose, such as SIGTERM."""
    return tuple(replace(found, severity="error") for found in explain_text("", machine, signal_number=signal_number))
