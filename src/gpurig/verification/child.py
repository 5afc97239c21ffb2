"""Run one framework's payload in the environment's Python, and gather its events."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from gpurig import payloads
from gpurig.host.environment import Environment
from gpurig.host.process import Result, run
from gpurig.payloads.protocol import MARK

# Loads the payloads as a package of their own, so that nothing else of gpurig's gets on the child's path.
_BOOT = """
import importlib, importlib.util, json, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
path, name, arguments = sys.argv[1:]
spec = importlib.util.spec_from_file_location("_gpurig_payloads", path)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module(spec.name + "." + name).main(*json.loads(arguments))
"""


class Run(Struct, frozen=True):
    events: list[dict[str, Any]]
    result: Result


def run_payload(
    environment: Environment,
    name: str,
    arguments: Sequence[object],
    timeout: float,
    variables: Mapping[str, str] | None = None,
) -> Run:
    """The GPU variables are left to the environment's own start-up hook, so that it is proved too."""

    command: list[str | Path] = [environment.python, "-c", _BOOT, payloads.__file__, name, json.dumps(arguments)]
    inherited = {key: value for key, value in os.environ.items() if key != "PYTHONHOME"}
    with tempfile.TemporaryDirectory(prefix="gpurig-") as empty:  # a folder named torch must not shadow it
        result = run(command, timeout=timeout, env={**inherited, **(variables or {})}, cwd=Path(empty))
    lines = result.stdout.splitlines()
    events = [json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK) and line.endswith("}")]
    other = "\n".join(line for line in lines if line and not line.startswith(MARK))
    return Run(events, Result(result.code, other, result.stderr, result.timed_out))
