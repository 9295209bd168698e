"""Says on standard error what is being compiled while a caller waits."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# No driver tells whether it has a kernel in its own cache. One that has takes a small part of this.
PATIENCE_SECONDS = 2.0


def say(activity: str) -> None:
    print(f"kvx: {activity}", file=sys.stderr, flush=True)


@contextmanager
def saying_if_slow(activity: str) -> Iterator[None]:
    timer = threading.Timer(PATIENCE_SECONDS, say, [activity])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
