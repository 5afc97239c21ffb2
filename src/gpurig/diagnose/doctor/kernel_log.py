"""What the kernel said about the GPU since it booted."""

import re

from gpurig.host.files import Files
from gpurig.model.findings import Finding, errors
from gpurig.model.machine import Machine

_READERS = (("dmesg",), ("journalctl", "--dmesg", "--boot", "--quiet", "--no-pager", "--output=cat"))
# Other modules are refused and other devices fail too. NVIDIA's messages go on over lines that do not name it.
_ABOUT = {"nvidia": r"(?i)nvidia|NVRM", "amd": r"(?i)amdgpu|amdkcl|\bkfd\b"}
_TELLING = (
    "wrong-driver", "kernel-unsupported", "pcie-atomics-missing", "secure-boot-blocks-module",
    "driver-library-mismatch",
)  # fmt: skip


def lines_about(files: Files, vendor: str) -> list[str] | None:
    """None where the log cannot be read, which often takes root."""
    log = _read(files)
    return [line for line in log.splitlines() if re.search(_ABOUT[vendor], line)] if log else None


def cause_in(lines: list[str], machine: Machine) -> Finding | None:
    from gpurig.diagnose.logs import explain_text

    return next((found for found in errors(explain_text("\n".join(lines), machine)) if found.cause in _TELLING), None)


def _read(files: Files) -> str:
    if not files.live:
        return files.text("/var/log/dmesg") or ""  # Ubuntu saves the last boot's
    from gpurig.host.process import run

    results = (run(reader, timeout=10) for reader in _READERS)
    return next((result.stdout for result in results if result.ok and result.stdout.strip()), "")
