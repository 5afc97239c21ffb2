"""Time `gpurig explain` on large logs of several shapes: python benchmarks/explain.py [MEGABYTES]"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

FAILURE = "c++: fatal error: Killed signal terminated program cc1plus\n"


def compiling(step: int) -> str:
    return (
        f"[{step}/9000000] Building CXX object lib/CMakeFiles/core.dir/ops/kernel_{step * 7919:x}.cpp.o\n"
        f"/src/ops/kernel_{step}.cpp:{step % 900}:5: warning: unused variable 'x{step}' [-Wunused-variable]\n"
    )


def near_misses(step: int) -> str:
    return f"lib{step}.so.{step}: cannot open shared object file; undefined symbol: f{step} GLIBC_ is ' not found\n"


# Each shape: the text for a step, and the file's encoding.
SHAPES: dict[str, tuple[Callable[[int], str], str]] = {
    "build log": (compiling, "utf-8"),
    "no newline": (lambda step: compiling(step).replace("\n", " "), "utf-8"),
    "colour and time stamps": (lambda step: f"2026-01-02T03:04:05Z \x1b[1m{compiling(step)}\x1b[0m", "utf-8"),
    "UTF-16": (compiling, "utf-16"),
    "an error on every line": (near_misses, "utf-8"),
    "one long word": (lambda _: "lib" * 100, "utf-8"),
}


def measure(log: Path) -> tuple[float, int, list[str]]:
    """CPU seconds, peak megabytes and the causes."""
    child = subprocess.Popen(["gpurig", "explain", log, "--log-only", "--json"], stdout=subprocess.PIPE)
    assert child.stdout
    answer = json.load(child.stdout)
    usage = os.wait4(child.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024, [found["cause"] for found in answer["findings"]]


def main() -> None:
    size = int(float(sys.argv[1] if sys.argv[1:] else 200) * 1e6)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        for name, (text, encoding) in SHAPES.items():
            with log.open("w", encoding=encoding) as file:
                step = 0
                while file.tell() < size:
                    file.write("".join(map(text, range(step, step := step + 100))))
                file.write(FAILURE)
            started = time.monotonic()
            seconds, megabytes, causes = measure(log)
            verdict = "found" if "build-out-of-memory" in causes else "MISSED"
            print(f"{name:24} {seconds:5.1f} s CPU {time.monotonic() - started:5.1f} s wall {megabytes:3} MB {verdict}")


if __name__ == "__main__":
    main()
