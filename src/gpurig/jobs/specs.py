"""Gather a request's specs from the command line and from requirements files."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from msgspec.structs import replace

from gpurig.host.text import read_user_file, unpasted
from gpurig.model.environment import canonical
from gpurig.model.errors import InputError
from gpurig.model.request import Request
from gpurig.model.sources import UPSTREAM
from gpurig.model.specifiers import split
from gpurig.model.system_parts import part_of

_SHORT = {"-r": "--requirement", "-c": "--constraint", "-i": "--index-url", "-f": "--find-links", "-e": "--editable"}
# They tune pip, and change nothing that gpurig decides.
_PASSED_OVER = (
    "--pre",
    "--prefer-binary",
    "--only-binary",
    "--no-binary",
    "--require-hashes",
    "--trusted-host",
    "--use-feature",
)
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[=\s]*(.*)")
_WHEEL = re.compile(r"([^/]+?)-\d[^/]*\.whl(?:[#?].*)?$")


def with_specs(request: Request, specs: Sequence[str], files: Iterable[Path] = ()) -> Request:
    """`driver`, `cuda`, `rocm` and their like name parts of the system; in a requirements file they are packages."""
    request = replace(
        request,
        specs=request.specs + tuple(_spec(text, Path.cwd()) for text in specs if not part_of(text)),
        system=request.system + tuple(filter(part_of, specs)),
    )
    for file in files:
        request = _with_file(request, file, ())
    return request


def with_lines(request: Request, text: str, origin: Path, seen: tuple[Path, ...] = ()) -> Request:
    """`origin` is the file that the text is from: paths in it count from there."""
    for number, line in _logical_lines(text):
        if option := _OPTION.fullmatch(line):
            name = _SHORT.get(option[1], option[1])
            request = _with_option(request, name, option[2].strip("'\""), f"{origin}, line {number}", (*seen, origin))
            continue
        spec = _spec(re.split(r"\s+--", line)[0], origin.parent)
        hashes = tuple(re.findall(r"--hash[=\s]+sha256:([0-9a-f]{64})", line.lower()))
        request = replace(
            request, specs=(*request.specs, spec), hashes=request.hashes | ({split(spec)[0]: hashes} if hashes else {})
        )
    return request


def _with_file(request: Request, file: Path, seen: tuple[Path, ...]) -> Request:
    if file.resolve() in map(Path.resolve, seen):
        raise InputError(f"{file} includes itself.", "Remove the -r or -c line that leads back to it.")
    return with_lines(request, read_user_file(file, "requirements file"), file, seen)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    pending = ""
    for number, raw in enumerate([*unpasted(text).split("\n"), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", raw).strip()
        if line.endswith("\\"):
            pending += line[:-1] + " "
        elif whole := (pending + line).strip():
            pending = ""
            yield number, re.sub(r"\$\{(\w+)\}", lambda found: os.environ.get(found[1], found[0]), whole)


def _with_option(request: Request, name: str, value: str, where: str, seen: tuple[Path, ...]) -> Request:
    folder = seen[-1].parent
    # gpurig picks the vendors' indexes itself; a line for one names a machine that this may not be.
    is_vendors = value.startswith(UPSTREAM["pytorch"] + UPSTREAM["amd"])
    if name == "--requirement":
        return _with_file(request, folder / value, seen)
    if name == "--constraint":
        return replace(request, constraints=request.constraints + _with_file(Request(), folder / value, seen).specs)
    if name == "--editable":
        return replace(request, specs=(*request.specs, f"-e {_location(value, folder)}"))
    if name in _PASSED_OVER or is_vendors:
        return request
    if name == "--index-url":
        return replace(request, index=value)
    if name == "--extra-index-url":
        return replace(request, indexes=(*request.indexes, value))
    if name == "--find-links":
        return replace(
            request, find_links=(*request.find_links, value if "://" in value else str((folder / value).absolute()))
        )
    raise InputError(f"{where}: gpurig does not know the option {name}.", "Remove that line.")


def _spec(text: str, folder: Path) -> str:
    """A path becomes a URL, and a wheel gets the name in its file name."""
    text = text.strip()
    if not text or text.startswith("-") or re.search(r"[\x00-\x1f]", text):
        raise InputError(f"{text!r} is not a requirement.", "Write it as pip does, such as torch==2.5.1.")
    if re.match(r"[\w.\[\], -]+@", text) or not re.search(r"^[.~]|^[^;]*/|\.(whl|tar\.gz|zip)$", text):
        return text
    location = _location(text, folder)
    wheel = _WHEEL.search(unquote(location))
    return f"{canonical(wheel[1])} @ {location}" if wheel else location


def _location(text: str, folder: Path) -> str:
    if "://" in text:
        return text
    name, bracket, extras = text.rpartition("[") if text.endswith("]") else (text, "", "")
    path = (folder / Path(name).expanduser()).resolve()
    if not path.exists():
        raise InputError(f"There is no file or folder {shlex.quote(str(path))}.", "Check the path.")
    return path.as_uri() + bracket + extras
