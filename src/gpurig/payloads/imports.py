"""Import a framework and what goes with it, in a verification's events. A crash or a hang leaves a traceback."""

import faulthandler
import importlib
import importlib.util
from typing import Any, Callable, Iterator, List

from .protocol import Check, emit, run_checks


def main(name: str, companions: List[str], patience: float) -> None:
    faulthandler.enable(all_threads=False)
    faulthandler.dump_traceback_later(patience)
    framework = importlib.import_module(name)
    emit("imported", version=str(framework.__version__), built_for="cpu")
    emit("device", number=0, of=1, name="CPU")
    run_checks(_checks(framework, companions))
    emit("throughput", gflops=None)


def _checks(framework: Any, companions: List[str]) -> Iterator[Check]:
    if framework.__name__ == "torch" and importlib.util.find_spec("numpy"):
        # Under the wrong NumPy, torch imports and computes; only the exchange of arrays fails.
        yield "NumPy", 0, lambda: framework.from_numpy(importlib.import_module("numpy").zeros(2)).numpy().sum()
    for companion in companions:
        yield companion + " import", 0, _importer(companion)


def _importer(name: str) -> Callable[[], float]:
    return lambda: 0.0 if importlib.import_module(name) else 1.0
