"""Where a variable was set, so that the user can remove it for good."""

import re

from gpurig.diagnose.doctor.patient import Patient

_SYSTEM = ("/etc/environment", "/etc/environment.d/*.conf", "/etc/profile", "/etc/profile.d/*.sh", "/etc/bash.bashrc")
_HOME = (
    ".profile", ".bash_profile", ".bashrc", ".zshenv", ".zprofile", ".zshrc", ".config/fish/config.fish",
    ".config/environment.d/*.conf",
)  # fmt: skip
_ENVIRONMENT = ("bin/activate", "etc/conda/activate.d/*.sh", "conda-meta/state")


def set_in(patient: Patient, name: str) -> tuple[str, ...]:
    """A line of evidence for each start-up file that sets it."""
    files, environment = patient.files, patient.environment
    if environment and name in environment.variables:
        return (f"{name} is set when the environment's Python starts.",)
    if files is None or not files.live:
        return ()
    patterns = [*_SYSTEM, *(f"{files.variable('HOME')}/{pattern}" for pattern in _HOME)]
    patterns += [f"{environment.path}/{pattern}" for pattern in _ENVIRONMENT] if environment else []
    sets = re.compile(rf"[^#]*(?:\b{name}=|\"{name}\":|\bset\s+-\w*x\w*\s+{name}\b)")
    return tuple(
        f"{name} is set in {path}, line {place}."
        for pattern in patterns
        for path in files.glob(pattern)
        for place, line in enumerate((files.data(path) or b"").decode(errors="replace").splitlines(), 1)
        if name in line and sets.match(line)
    )[:4]
