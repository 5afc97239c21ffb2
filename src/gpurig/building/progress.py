"""Progress and the time left, from the counts that ninja and bazel print."""

import re
import time
from collections.abc import Callable

from gpurig.model.build_effort import duration

_COUNT = re.compile(r"\[([\d,]+) ?/ ?([\d,]+)\]")
_SECONDS_BETWEEN = 30


class Progress:
    def __init__(self, title: str, say: Callable[[str], None], clock: Callable[[], float] = time.monotonic) -> None:
        self.title, self.say, self.clock = title, say, clock
        self.began = self.said = clock()
        self.first: tuple[float, int] | None = None  # when the counting started, and at what
        self.done = self.total = 0

    def read(self, line: str) -> None:
        if found := _COUNT.match(line):
            done, self.total = (int(part.replace(",", "") or 0) for part in found.groups())
            starts = self.first is None or done < self.done  # a build may run ninja several times
            self.done = done
            if starts:
                self.first = (self.clock(), done)
                self._report()

    def tick(self) -> None:
        """Says less as the build goes on, so that a day's build does not fill the terminal."""
        if self.clock() - self.said >= max(_SECONDS_BETWEEN, min((self.said - self.began) / 10, 600)):
            self._report()

    def _report(self) -> None:
        self.said = now = self.clock()
        if self.first is None:
            self.say(f"{self.title}: running for {duration(now - self.began)}")
            return
        since, start = self.first
        left = (now - since) / (self.done - start) * (self.total - self.done) if self.done > start else 0
        self.say(
            f"{self.title}: {self.done} of {self.total} steps" + (f", about {duration(left)} left" if left else "")
        )
