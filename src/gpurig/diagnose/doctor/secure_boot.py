"""Whether Secure Boot refuses a kernel module."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpurig.host.files import Files, Miss
from gpurig.model.findings import Finding

# Linux's include/linux/module_signature.h
_SIGNED = b"~Module signature appended~\n"
# Where Ubuntu's DKMS, other DKMS and akmods keep the certificate of the key that they sign with.
_CERTIFICATES = ("/var/lib/shim-signed/mok/MOK.der", "/var/lib/dkms/mok.pub", "/etc/pki/akmods/certs/public_key.der")
_OWNER_KEYS = ("/sys/firmware/efi/mok-variables/MokListRT*", "/sys/firmware/efi/efivars/MokListRT*")
_FIRMWARE_KEYS = "/sys/firmware/efi/efivars/db-*"


def refusal(files: Files, module: str) -> Finding | None:
    """For a machine with Secure Boot on, and the path of a module that is not loaded."""
    if "[none]" in (files.text("/sys/kernel/security/lockdown") or "") and not _enforces(files):
        return None  # some kernels, such as Arch's, load any module under Secure Boot
    signed = _is_signed(files, module)
    if signed is False:
        summary = "Secure Boot is on, and the driver's module is not signed."
        fix = "Have DKMS sign it and enrol that key, or switch Secure Boot off in the firmware."
        return Finding("secure-boot-blocks-module", "error", summary, (module,), fix)
    built_here = any(folder in module for folder in ("/updates/", "/extra/"))
    if signed and built_here and (certificate := _unenrolled(files)):
        summary = "Secure Boot is on, and the key that signs this machine's own modules is not enrolled."
        fix = f"Run `sudo mokutil --import {certificate}`, reboot, and confirm at the machine's own console."
        return Finding("secure-boot-blocks-module", "error", summary, (module,), fix)
    return None


def _enforces(files: Files) -> bool:
    return files.text("/sys/module/module/parameters/sig_enforce") == "Y"


def _is_signed(files: Files, module: str) -> bool | None:
    import gzip
    import lzma

    from gpurig.binary.zstd import ZstdFile

    openers: dict[str, Callable[..., Any]] = {"xz": lzma.open, "gz": gzip.open, "zst": ZstdFile}
    opener = openers.get(module.rpartition(".")[2], open)
    with suppress(Exception), opener(files.locate(module), "rb") as file:  # each codec has errors of its own
        tail = b""
        while block := file.read(1 << 20):
            tail = (tail + block)[-len(_SIGNED) :]
        return tail == _SIGNED
    return None


def _unenrolled(files: Files) -> str | None:
    """The lists hold each certificate whole. None where one is enrolled, or where that cannot be seen."""
    lists = [files.data(path) for pattern in _OWNER_KEYS for path in files.glob(pattern)]
    if not any(lists):
        return None
    enrolled = b"".join(part or b"" for part in (*lists, *map(files.data, files.glob(_FIRMWARE_KEYS))))
    found = {path: data for path in _CERTIFICATES if (data := files.data(path)) is not Miss.ABSENT}
    if any(not data or data in enrolled for data in found.values()):
        return None
    return next(iter(found), None)
