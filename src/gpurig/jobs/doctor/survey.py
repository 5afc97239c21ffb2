"""Find the environment to examine, and ask its Python what it sees."""

import os
import shutil
from pathlib import Path

from gpurig.diagnose.doctor.patient import Surveyed
from gpurig.diagnose.doctor.problem import Problem
from gpurig.host.environment import Environment, find_environment
from gpurig.model.machine import Machine
from gpurig.model.versions import short

_STARTING = 60.0  # seconds; a cold network file system is slow
_SET_BY_STARTING = ("LC_CTYPE", "PWD", "OLDPWD", "SHLVL", "_")


def environment_named(env: str | Path | None) -> Surveyed | None:
    """Not surveyed yet. Besides a venv or conda environment, `env` may be any Python, such as the system's."""
    found = find_environment(env)
    path, python = found.path, found.python
    if env is not None and not os.path.lexists(path) and (on_path := shutil.which(env)):
        path = Path(on_path).absolute()
    if found.kind is None and env is not None and path.is_file() and path.name.startswith(("python", "pypy")):
        path, python = path.parent.parent, path
    elif env is not None:
        found.require()
    elif found.kind is None:
        return None
    own = Environment(path)
    folders = (own.site_packages.resolve(),) if own.kind else ()
    return Surveyed(path, interpreter=python, version=own.python_version or "3", folders=folders)


def survey(environment: Surveyed, machine: Machine, timeout: float | None) -> Surveyed | Problem:
    from gpurig.verification.child import run_payload

    run = run_payload(environment, "survey", [], min(timeout or _STARTING, _STARTING))
    if not run.events:
        result, python = run.result, environment.python
        fix = f"`gpurig clone {environment.path} --env NEW` rebuilds the environment."
        if not python.exists():
            return Problem("broken-environment", "error", f"{python} is gone, or links to a Python that is.", fix=fix)
        from gpurig.diagnose.logs import explain_text

        summary = f"{python} {'hangs as it starts' if result.timed_out else 'does not start'}."
        for found in explain_text(result.stderr, machine, signal_number=None if result.timed_out else -result.code):
            if found.severity == "error":
                return Problem(found.cause, "error", f"{summary} {found.summary}", found.evidence, found.fix)
        fix = f"A .pth file or sitecustomize.py may be to blame: see if `{python} -S` starts. {fix}"
        return Problem("broken-environment", "error", summary, result.tail(6), fix)
    said = run.events[-1]
    folders = dict.fromkeys(Path(entry).resolve() for entry in said["path"] if os.path.isabs(entry))  # noqa: PTH117
    return Surveyed(
        environment.path,
        interpreter=environment.python,
        version=said["version"],
        folders=tuple(folders),
        glibc=short(said["libc"] or "") or None,
        hooked=said["hooked"],
        variables={
            name: value
            for name, value in said["variables"].items()
            if os.environ.get(name) != value and name not in _SET_BY_STARTING
        },
    )
