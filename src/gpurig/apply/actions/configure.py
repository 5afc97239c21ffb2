"""Write an environment's record, the start-up hook that sets its GPU variables, and the guard on its build."""

from pathlib import Path

from gpurig.apply.context import Context
from gpurig.apply.journal import Saved
from gpurig.apply.swap import Swap, edited, save, undo
from gpurig.host.environment import CONSTRAINTS, Environment
from gpurig.installers.environment_files import MARK, files_of, guarded_activation
from gpurig.model.actions import Configure
from gpurig.model.findings import Finding

__all__ = ["check", "do", "edited", "save", "undo"]


def check(action: Configure, context: Context) -> bool:
    return not _outdated(action, context.environment) and not _missing_links(action, context.environment)


def do(action: Configure, saved: Saved, context: Context) -> None:
    swap = Swap(context)
    if not swap.is_staged:
        files, stage = _outdated(action, context.environment), swap.begin()
        for path, text in files.items():
            if text is not None:
                staged = stage / path.relative_to(context.environment.path)
                staged.parent.mkdir(parents=True, exist_ok=True)
                staged.write_text(text, encoding="utf-8", errors="surrogateescape")
        for path, target in _missing_links(action, context.environment).items():
            staged = stage / path.relative_to(context.environment.path)
            staged.parent.mkdir(parents=True, exist_ok=True)
            staged.symlink_to(target)
        swap.seal(files)
    if (own := context.environment.path / "pip.conf") not in _files(action, context.environment):
        fix = f"Add `constraint = {context.environment.path / CONSTRAINTS}` to its [install] section."
        context.findings.append(
            Finding("caveat", "warning", f"{own} is yours, so pip may later swap this build.", fix=fix)
        )
    swap.forwards()


def _files(action: Configure, environment: Environment) -> dict[Path, str | None]:
    root, site_packages = environment.path, str(environment.site_packages.relative_to(environment.path))
    files = files_of(action, str(root), site_packages, conda=environment.kind == "conda")
    if MARK not in (_text(root / "pip.conf") or MARK):
        del files["pip.conf"]  # the user's own
    if environment.kind == "venv" and (script := _text(root / "bin/activate")):
        files["bin/activate"] = guarded_activation(script, str(root))
    return {root / name: text for name, text in files.items()}


def _outdated(action: Configure, environment: Environment) -> dict[Path, str | None]:
    return {path: text for path, text in _files(action, environment).items() if _text(path) != text}


def _missing_links(action: Configure, environment: Environment) -> dict[Path, str]:
    """CUPTI 11's name holds its minor version. TensorFlow's profiler then tries the bare name, in its own folder."""
    site_packages = environment.site_packages
    link, found = site_packages / "tensorflow/libcupti.so", site_packages.glob("nvidia/cuda_cupti/lib/libcupti.so.11.*")
    library = next(found, None) if "tensorflow" in action.record.preloads and not link.exists() else None
    return {link: f"../{library.relative_to(site_packages)}"} if library else {}


def _text(path: Path) -> str | None:
    return path.read_text(encoding="utf-8", errors="surrogateescape") if path.is_file() else None
