"""The files that gpurig keeps in an environment: its record, the start-up hook, and the guard on its build."""

from pathlib import PurePosixPath
from shlex import quote

import msgspec

from gpurig import payloads
from gpurig.host.environment import CONSTRAINTS, RECORD
from gpurig.model.actions import Configure

MARK = "# Written by gpurig"
ACTIVATION_OPENING = "deactivate () {\n"
_UNSET = '[ -z "${_GPURIG_GUARD:-}" ] || unset UV_CONSTRAINT _GPURIG_GUARD'


def files_of(action: Configure, environment: str, site_packages: str, *, conda: bool) -> dict[str, str | None]:
    """By path under the environment. None: the file should not be there."""
    record, url = action.record, PurePosixPath(environment, CONSTRAINTS).as_uri()
    hook = None
    if record.variables or record.preloads:
        hook = f"{payloads.source('startup')}\n\nstart({record.variables!a}, {list(record.preloads)!a})\n"
    guard = [f"{MARK}: pip and uv keep this build. `gpurig upgrade` moves it.", *action.guard]
    return {
        str(RECORD): msgspec.json.format(msgspec.json.encode(record)).decode() + "\n",
        # Python runs a .pth file however it is started, so no activation is needed.
        f"{site_packages}/_gpurig_startup.py": hook,
        f"{site_packages}/_gpurig_startup.pth": hook and "import _gpurig_startup\n",
        str(CONSTRAINTS): "\n".join(guard) + "\n",
        "pip.conf": f"{MARK}\n[install]\nconstraint = {url}\n",
        # uv reads no file of an environment, so only activation can tell it.
        "etc/conda/activate.d/gpurig.sh": f"{MARK}\n{_exporting(environment)}\n" if conda else None,
        "etc/conda/deactivate.d/gpurig.sh": f"{MARK}\n{_UNSET}\n" if conda else None,
    }


def activation_parts(environment: str) -> tuple[str, str]:
    """A venv has no drop-in folder, so its own script gets a line inside `deactivate`, and two at its end."""
    return f"    {_UNSET}\n", f"\n{MARK}\n{_exporting(environment)}\n"


def guarded_activation(script: str, environment: str) -> str:
    if MARK in script or ACTIVATION_OPENING not in script:
        return script
    inside, after = activation_parts(environment)
    return script.replace(ACTIVATION_OPENING, ACTIVATION_OPENING + inside, 1) + after


def _exporting(environment: str) -> str:
    url = quote(PurePosixPath(environment, CONSTRAINTS).as_uri())
    return f'[ -n "${{UV_CONSTRAINT:-}}" ] || export UV_CONSTRAINT={url} _GPURIG_GUARD=1'
