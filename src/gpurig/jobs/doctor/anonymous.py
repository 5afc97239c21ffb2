"""Take the names of people and hosts, and the numbers that identify hardware, out of what is to be published."""

import os
import pwd
import re

from msgspec.structs import replace

from gpurig.host.files import Files
from gpurig.model.machine import Cuda, Machine, Python, Rocm
from gpurig.model.sources import redact

_FIRST_PERSON = 1000  # the lowest uid that is not a service's
# These name nobody, and are ordinary words of a report too.
_COMMON = {
    "root", "nobody", "user", "localhost", "localdomain", "ubuntu", "debian", "fedora", "centos", "nvidia", "amd",
    "gpu", "cuda", "rocm", "torch", "python", "home", "local", "video", "render",
}  # fmt: skip
_PATTERNS = (
    (r"(/home|/Users|/users|/run/media|/media)/[^/\s:'\"`]+", r"\1/USER"),
    (r"\b(GPU|MIG)-[0-9a-fA-F][0-9a-fA-F-]{3,}", r"\1-SERIAL"),
    (r"\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b", "SERIAL"),
    (r"(?i)\b(serial(?:[ _]?number)?|unique[ _]?id|uuid)(\s*[:=]\s*)[\w-]+", r"\1\2SERIAL"),
    (r"\b(?:[0-9a-fA-F]{2}:){5}[0-9a-fA-F]{2}\b", "ADDRESS"),
    (r"\b(?:192\.168|172\.(?:1[6-9]|2\d|3[01]))\.\d+\.\d+\b", "ADDRESS"),  # others look like versions
    (r"\b[\w.+-]+@[a-zA-Z][\w-]*(?:\.[\w-]+)+", "USER@HOST"),
    (r"(?i)\b(hostname:\s*)[\w.-]+", r"\1HOST"),
    (r"\b(https?://)(?![\w.-]*(?:nvidia|amd|radeon|pytorch|tensorflow|numpy|github)\.(?:com|org)\b)[^/\s]+", r"\1HOST"),
)


class Scrubber:
    def __init__(self, files: Files | None) -> None:
        names = dict.fromkeys(_hosts(files), "HOST") | dict.fromkeys(_users(files), "USER")
        self._names = {name.lower(): mask for name, mask in names.items() if name and name.lower() not in _COMMON}
        self._home = os.environ.get("HOME", "").rstrip("/")

    def text(self, text: str) -> str:
        text = redact(text)
        if self._home:
            text = re.sub(rf"(?<![\w/.]){re.escape(self._home)}(?![\w.-])", "~", text)
        for pattern, mask in _PATTERNS:
            text = re.sub(pattern, mask, text)
        for name in sorted(self._names, key=len, reverse=True):
            text = re.sub(rf"(?i)(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", self._names[name], text)
        return text

    def machine(self, machine: Machine) -> Machine:
        cuda, rocm = machine.cuda, machine.rocm
        return replace(
            machine,
            gpus=machine.gpus and tuple(replace(gpu, uuid=None) for gpu in machine.gpus),
            os=replace(machine.os, kernel=machine.os.kernel and self.text(machine.os.kernel)),
            cuda=replace(cuda, path=cuda.path and self.text(cuda.path)) if isinstance(cuda, Cuda) else cuda,
            rocm=replace(rocm, path=rocm.path and self.text(rocm.path)) if isinstance(rocm, Rocm) else rocm,
            gpu_groups=tuple(map(self.text, machine.gpu_groups)),
            pythons=machine.pythons and tuple(Python(python.version) for python in machine.pythons),
        )


def _hosts(files: Files | None) -> list[str]:
    names = [os.uname().nodename, os.environ.get("HOSTNAME", ""), (files and files.text("/etc/hostname")) or ""]
    return [part for name in names for part in (name, *name.split(".", 1)) if "." in part or name.startswith(part)]


def _users(files: Files | None) -> list[str]:
    names = [os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER")]
    try:
        names.append(pwd.getpwuid(os.getuid()).pw_name)
    except KeyError:
        names.append("")
    rows = re.findall(r"(?m)^([^:\n]+):[^:\n]*:(\d+):", (files and files.text("/etc/passwd")) or "")
    return names + [name for name, uid in rows if int(uid) >= _FIRST_PERSON]
