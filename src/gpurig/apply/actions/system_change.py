"""Any change to the system: its lowered sh, run as root."""

from base64 import b64encode

from gpurig.apply.context import Context
from gpurig.apply.journal import Saved
from gpurig.model.errors import NetworkError
from gpurig.model.findings import Finding
from gpurig.model.system_actions import SystemChange
from gpurig.planning.shell import lower
from gpurig.system.failure import failure_of
from gpurig.system.record import Record
from gpurig.system.shell import run_script
from gpurig.system.target import must_be

_MOST_BYTES = 8 * 2**20  # a key, or one small package


def check(action: SystemChange, context: Context) -> bool:
    must_be(action.system, context.root)
    lowered = lower(action, context.sources.mirrored)
    return run_script(lowered.script(lowered.check), context.root, privileged=False).ok


def save(action: SystemChange, context: Context) -> Saved:
    return {}  # root keeps its own record


def do(action: SystemChange, saved: Saved, context: Context) -> None:
    must_be(action.system, context.root)
    record = _record(action, context)
    _run(record.do(_fetched(record.lowered.download, context)), context)


def edited(action: SystemChange, saved: Saved, context: Context) -> list[str]:
    lines = _run(_record(action, context).edited(), context).splitlines()
    return [line.removeprefix("edited: ") for line in lines if line.startswith("edited: ")]


def undo(action: SystemChange, saved: Saved, context: Context) -> None:
    _run(_record(action, context).undo(force=context.force), context)
    reminder = Finding("paused", "note", "The kernel keeps what it has loaded until you reboot.")
    if action.at_boot and not context.root and reminder not in context.findings:
        context.findings.append(reminder)


def _record(action: SystemChange, context: Context) -> Record:
    run, _, step = context.step_id.rpartition("-")
    return Record(run, step, context.seal, lower(action, context.sources.mirrored))


def _run(script: str, context: Context) -> str:
    result = run_script(script, context.root, privileged=True, changes=True, say=context.say)
    if not result.ok:
        raise failure_of(result)
    return result.stdout


def _fetched(url: str, context: Context) -> str:
    """As the user, with their proxy and certificates; a small system has neither curl nor wget."""
    if not url:
        return ""
    from gpurig.net import http

    def attempt() -> bytes:
        with http.get(url, context.sources) as response:
            return response.body(_MOST_BYTES)

    try:
        content = path.read_bytes() if (path := http.local_path(url)) else http.retrying(attempt)
    except OSError as error:
        raise NetworkError(f"Cannot read {path}: {error.strerror}.", "Check the mirror.") from None
    if not content:
        raise NetworkError(f"{url.rpartition('/')[2]} is empty at its source.", "Check the mirror.")
    return b64encode(content).decode()
