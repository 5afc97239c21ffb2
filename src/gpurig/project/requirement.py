"""Turn one requirement, in any of pip's spellings, into `name[extras] @ URL ; marker` or a bare URL."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from gpurig.core.errors import InputError
from gpurig.core.sources import quote_login, redact_argument
from gpurig.core.versions import PLAIN, canonical
from gpurig.host.folders import parse_path
from gpurig.lazy import packaging

_NAME = r"[A-Za-z0-9](?:[\w.-]*[A-Za-z0-9])?"
_EXTRAS = r"\[[\w.,\s-]*\]"
_NAMED_URL = rf"({_NAME})\s*({_EXTRAS})?\s*@\s*(\S+)\s*(?:;(.*))?"
_URL = r"(?i)[a-z][a-z0-9+]*://|(git\+)?file:"
_PATH = r"[.~]|[^@]*[/\\]|.*\.(whl|zip|tar|tgz|tar\.(gz|bz2|xz))(\[.*\])?$"
_WHEEL = r"/([\w.]+)-\d[^/]*\.whl(?:[#?].*)?$"
_EGG = rf"[#&]egg=({_NAME}?)(?:(?:-|==)\d[^&\[]*)?({_EXTRAS})?(?=&|$)"
_OPPOSITES = {"==": "!=", "<": ">=", ">": "<=", "and": "or", "in": "not in"}
_OPPOSITES |= {value: key for key, value in _OPPOSITES.items()}
_EXAMPLE = "Write it as pip does, such as torch==2.5.1."


def normalize_requirement(text: str, folders: Sequence[Path], *, editable: bool = False) -> str:
    """A relative path counts from the first of `folders` that has it. Only a local project stays editable."""
    text = text.strip()
    if PLAIN.fullmatch(text) and not editable:
        return text
    if not text or text.startswith("-") or re.search(r"[\x00-\x08\x0a-\x1f]", text):
        raise InputError(f"{redact_argument(text)!r} is not a requirement.", _EXAMPLE)
    text = text.replace("\t", " ")
    if re.match(r"\w+\+[\w.-]+@[\w.-]+:", text):
        raise InputError("A repository needs a URL with a scheme.", "Write it as git+ssh://git@HOST/PATH.")
    if re.match(_URL, text):
        name, extras = "", ""
        location, _, marker = text.partition("; ")
    elif named := re.fullmatch(_NAMED_URL, text):
        name, extras, location, marker = named.groups("")
    elif editable or re.match(_PATH, text.partition(";")[0].strip()):
        name = ""
        location, _, marker = text.partition(";")
        location, extras = _split_extras(location.strip())
    else:
        _check_syntax(text)
        return text
    url = _to_url(location.strip(), folders)
    suffix = f" ; {marker.strip()}".removesuffix(" ; ")
    if egg := re.search(_EGG, url):
        name, extras = name or egg[1], extras or egg[2] or ""
        url = _without_egg(url)
    elif wheel := re.search(_WHEEL, unquote(url)):
        name = name or wheel[1]
    _check_syntax(f"{name or 'project'}{extras} @ file:///{suffix}")
    if editable and url.startswith("file:"):
        return f"-e {url}{extras}{suffix}"
    if editable and not url.startswith("git+"):
        raise InputError("-e takes a project's folder or a git+ URL.", "Remove the -e.")
    if name:
        return f"{canonical(name)}{extras} @ {url}{suffix}"
    return f"{url}{extras}{suffix}"


def _split_extras(location: str) -> tuple[str, str]:
    if found := re.fullmatch(rf"(.+)({_EXTRAS})", location):
        return found[1], found[2]
    return location, ""


def _without_egg(url: str) -> str:
    address, _, fragment = url.partition("#")
    rest = "&".join(part for part in fragment.split("&") if not part.startswith("egg="))
    return f"{address}#{rest}".removesuffix("#")


def _to_url(location: str, folders: Sequence[Path]) -> str:
    if other := re.match(r"(hg|svn|bzr)\+", location):
        raise InputError(
            f"gpurig installs from git repositories only, not from {other[1]}.", "Check it out, and name its folder."
        )
    if location.startswith("git://"):
        return f"git+{quote_login(location)}"
    if relative := re.match(r"file:(?!//)([^#]*)(.*)", location):
        return _find_path(unquote(relative[1]), folders).as_uri() + relative[2]
    if re.match(_URL, location):
        return quote_login(location)
    return _find_path(location, folders).as_uri()


def _find_path(location: str, folders: Sequence[Path]) -> Path:
    given = parse_path(location, "The requirement")
    paths = [Path(os.path.realpath(folder / given)) for folder in folders]
    present = list(filter(os.path.exists, paths))
    if not present:
        raise InputError(f"There is no file or folder {shlex.quote(str(paths[0]))}.", "Check the path.")
    return next(filter(_is_installable, present), present[0])


def _is_installable(path: Path) -> bool:
    return any(map(os.path.isfile, (path, path / "pyproject.toml", path / "setup.py")))


def _check_syntax(text: str) -> None:
    try:
        packaging.requirements.Requirement(text)
    except packaging.requirements.InvalidRequirement as error:
        version, semicolon, marker = text.partition(";")
        version = re.sub(r"(?<![=<>!~])=(?!=)([^=]*)(=.*)?", r"==\1", version)
        corrected = re.sub(r"([<>]=?[^,]*?)\.?\*", r"\1", version) + semicolon + marker
        fix = _EXAMPLE
        if corrected != text and "://" not in text:
            fix = f"Did you mean {corrected}?"
        raise InputError(
            f"{redact_argument(text)!r} is not a requirement: {str(error).splitlines()[0]}.", fix
        ) from None


def find_extras(requirement: str) -> str:
    """Its extras with their brackets, or ""."""
    if found := re.match(r"[\w.\s-]+(\[.*?\])", requirement):
        return found[1]
    return ""


def join_markers(first: str, second: str) -> str:
    if first and second and first != second:
        return f"({first}) and ({second})"
    return first or second


def with_marker(line: str, marker: str) -> str:
    if not marker:
        return line
    requirement, _, own = line.partition("; " if "://" in line else ";")
    return f"{requirement.strip()} ; {join_markers(own.strip(), marker)}"


def negate_marker(marker: str) -> str:
    """Markers have no `not`. Each `and` binds before `or`, which the brackets keep."""
    words = re.findall(r"""'[^']*'|"[^"]*"|not in\b|[\w.]+|[=!<>~]+|[()]""", marker)
    replacements = _OPPOSITES | {"or": ") and (", "(": "((", ")": "))"}
    return "(" + " ".join(replacements.get(word, word) for word in words) + ")"
