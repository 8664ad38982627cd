"""What a worker process measures, and how it reports."""

import json
import resource
import sys
import time


class Clock:
    def __init__(self):
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def read(self):
        """Wall and CPU seconds since the start; the CPU's are over all threads."""
        return time.perf_counter() - self._wall, time.process_time() - self._cpu


def serve(measure):
    """Run `measure` with the JSON options in the first argument, and print its figures as the last line."""
    figures = measure(**json.loads(sys.argv[1]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print("\n" + json.dumps({**figures, "peak_gb": peak}, default=float))
