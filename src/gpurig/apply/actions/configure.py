"""Write an environment's record, and the start-up hook that sets its GPU variables."""

from pathlib import Path

import msgspec

from gpurig import payloads
from gpurig.apply.context import Context
from gpurig.apply.journal import Saved
from gpurig.apply.swap import Swap, edited, save, undo
from gpurig.host.environment import RECORD, Environment
from gpurig.model.actions import Configure
from gpurig.model.environment import Record

__all__ = ["check", "do", "edited", "save", "undo"]


def check(action: Configure, context: Context) -> bool:
    files = _files(action.record, context.environment)
    return all((path.read_text(encoding="utf-8") if path.exists() else None) == text for path, text in files.items())


def do(action: Configure, saved: Saved, context: Context) -> None:
    swap = Swap(context)
    if not swap.is_staged:
        files, stage = _files(action.record, context.environment), swap.begin()
        for path, text in files.items():
            if text is not None:
                staged = stage / path.relative_to(context.environment.path)
                staged.parent.mkdir(parents=True, exist_ok=True)
                staged.write_text(text, encoding="utf-8")
        swap.seal(files)
    swap.forwards()


def _files(record: Record, environment: Environment) -> dict[Path, str | None]:
    """None: the file should not be there. Python runs a .pth file however it is started, so no activation is needed."""
    hook = None
    if record.variables or record.preloads:
        hook = f"{payloads.source('startup')}\n\nstart({record.variables!a}, {list(record.preloads)!a})\n"
    return {
        environment.path / RECORD: msgspec.json.format(msgspec.json.encode(record)).decode() + "\n",
        environment.site_packages / "_gpurig_startup.py": hook,
        environment.site_packages / "_gpurig_startup.pth": hook and "import _gpurig_startup\n",
    }
