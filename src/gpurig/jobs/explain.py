"""Explain a log from a file or a pipe, compressed or not."""

import importlib
import io
import sys
import zlib
from contextlib import ExitStack
from typing import BinaryIO, cast

from gpurig.diagnose.logs import BLOCK_SIZE, Explainer
from gpurig.model.errors import InputError
from gpurig.model.findings import Report
from gpurig.model.machine import Machine

STDIN = "-"

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
# nvidia-bug-report.sh and logrotate leave compressed logs.
_COMPRESSED = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "lzma", b"BZh91AY": "bz2", b"\x28\xb5\x2f\xfd": _ZSTD}
_NOT_TEXT = {
    b"\x7fELF": ("a program or library", "`gpurig check` reads those."),
    b"PK\x03\x04": ("a zip archive or a wheel", "Unpack the log from it; `gpurig check` reads a wheel."),
    b"\x89PNG": ("a picture", "Copy the text itself."),
    b"\xff\xd8\xff": ("a picture", "Copy the text itself."),
    b"%PDF-": ("a PDF file", "Copy the text itself."),
    b"LPKSHHRH": ("a binary journal", "Pipe `journalctl --file FILE` into gpurig."),
}


def explain_files(sources: tuple[str, ...], machine: Machine | None) -> Report:
    """Several files count as one log: a build's output and its make.log, say."""
    explainer = Explainer()
    empty = True
    for source in sources:
        stream = explainer.stream()
        with ExitStack() as stack:
            file = _open(source, stack)
            while data := _read(file, source):
                empty = empty and not data.strip()
                stream.feed(data)
        stream.close()
    if empty:
        raise InputError(
            f"There is nothing to explain: {' and '.join(map(_name, sources))} is empty.",
            "Errors go to standard error, so capture that too: `COMMAND 2>&1 | gpurig explain`.",
        )
    return Report(findings=explainer.findings(machine))


def _name(source: str) -> str:
    return "standard input" if source == STDIN else source


def _open(source: str, stack: ExitStack) -> BinaryIO:
    if source == STDIN and sys.stdin is None:
        raise InputError("Standard input is closed.", "Name a log file, or pipe one in.")
    try:
        raw = sys.stdin.buffer if source == STDIN else stack.enter_context(open(source, "rb"))  # noqa: PTH123, SIM115
        file = raw if isinstance(raw, io.BufferedReader) else io.BufferedReader(cast(io.RawIOBase, raw))
        head = file.peek(8)
    except OSError as error:
        pasted = " " in source and len(source) > 20
        raise InputError(
            f"Cannot read the log {_name(source)[:200]}: {error.strerror}.",
            "To explain a message itself, pipe it in: `echo 'MESSAGE' | gpurig explain`."
            if pasted
            else "Check the path.",
        ) from None
    for magic, (kind, advice) in _NOT_TEXT.items():
        if head.startswith(magic):
            raise InputError(f"{_name(source)} is {kind}, not a log.", advice)
    for magic, module in _COMPRESSED.items():
        if head.startswith(magic):
            return cast(BinaryIO, stack.enter_context(importlib.import_module(module).open(file)))
    return file


def _read(file: BinaryIO, source: str) -> bytes:
    try:
        return file.read(BLOCK_SIZE)
    except Exception as error:
        # The lzma and zstd errors have no common base, and their modules load only when needed.
        if isinstance(error, OSError | EOFError | zlib.error) or type(error).__name__ in ("LZMAError", "ZstdError"):
            raise InputError(f"Cannot read {_name(source)} to its end: {error}.", "Get a whole copy of it.") from None
        raise
