"""What the benchmark scripts measure with."""

import resource
import sys
import time
from pathlib import Path

import numpy as np


def least_time(call, repeats):
    """The least warm time, the time of the first call, and the result."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times[1:]), times[0], result


def time_for(call, seconds):
    """The least time of as many calls as start within these seconds."""
    least, end = np.inf, time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        call()
        least = min(least, time.perf_counter() - start)
    return least


def peak_megabytes(who=resource.RUSAGE_SELF):
    status = Path("/proc/self/status")
    if who == resource.RUSAGE_SELF and status.exists():  # ru_maxrss would count the parent's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e3
    return resource.getrusage(who).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def largest_error(found, expected):
    """The relative 2-norm error of the worst row."""
    expected = expected[:1] if len(found) == 1 else expected  # params without standard errors
    if found.shape != expected.shape:
        return np.inf
    return np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
