"""A limit on the CPU time of one fit, so that a slow model does not hold up a study."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class TooSlow(BaseException):
    """Not an `Exception`, which the fit itself might catch."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def stop(*arguments: object) -> None:
        raise TooSlow

    signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
