"""Time and memory as the rows and the λ grow, and of a stream against data in memory.

Each measurement runs in a fresh process. Times are warm. Memory is the peak resident size.
"""

import argparse
import json
import subprocess
import sys

import numpy as np
from timing import least_time, peak_megabytes
from workloads import synthetic

COLUMNS, BATCH = 50, 100_000
SWEEPS = ("ridge_path", "ridge_cv", "logistic_path", "logistic_cv")


def measure(name, rows, count):
    """For a stream, `count` is the size of its batches."""
    import jaxreg

    model = "logistic" if "logistic" in name else "ridge"
    is_stream = name == "stream"
    # The rows are made in parts, so that making them sets no peak.
    X, y = synthetic(model, BATCH, COLUMNS)(np.random.default_rng(0), min(rows / BATCH, 1))
    if is_stream:

        def batches():
            for first in range(0, rows, count):
                yield X[first % BATCH :][:count], y[first % BATCH :][:count]

        warm, first, _ = least_time(lambda: jaxreg.stream.ols(batches), 3)
    else:
        X, y = (np.concatenate([part] * -(-rows // BATCH))[:rows] for part in (X, y))
        lams = [np.logspace(0, -6, count) * (1e4 if model == "ridge" else 1)] * (name in SWEEPS)
        warm, first, _ = least_time(lambda: getattr(jaxreg, name)(X, y, *lams), 3)
    print(json.dumps([warm, first, peak_megabytes()]))


def apart(*job):
    command = [sys.executable, "-W", "ignore", __file__, "--measure", json.dumps(job)]
    return np.array(json.loads(subprocess.check_output(command)))


def stream(scale):
    rows, held = int(20_000_000 * scale), int(4_000_000 * scale)
    jobs = {f"In memory, {held:,} rows": ("ols", held, 0)}
    jobs |= {f"{rows:,} rows, batches of {b:,}": ("stream", rows, b) for b in (BATCH, 1000)}
    print(f"\n| ols, {COLUMNS} columns | Warm, s | First, s | Peak MB | Time per row |")
    print("|---|--:|--:|--:|--:|")
    per_row = None
    for label, job in jobs.items():
        warm, first, peak = apart(*job)
        per_row = per_row or warm / job[1]
        print(
            f"| {label} | {warm:.3g} | {first:.3g} | {peak:.0f} | {warm / job[1] / per_row:.2f}× |"
        )


def growth(scale):
    rows = int(BATCH * scale)
    print(f"\n| From {rows:,} × {COLUMNS}, 30 λ | Warm, s | Peak MB | 10× rows | 10× λ |")
    print("|---|--:|--:|--:|--:|")
    for name in ("ols", "logistic", *SWEEPS):
        base, cells = apart(name, rows, 30), []
        for job in [(10 * rows, 30), (rows, 300)][: 1 + (name in SWEEPS)]:
            longer, _, larger = apart(name, *job) / base
            cells.append(f"{longer:.1f}× time, {larger:.1f}× memory")
        print(f"| `{name}` | {base[0]:.3g} | {base[2]:.0f} | {' | '.join([*cells, ''][:2])} |")


def main():
    parts = {"stream": stream, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="stream or growth; both by default")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the number of rows")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(*json.loads(arguments.measure))
    for part in arguments.parts or parts:
        parts[part](arguments.scale)


if __name__ == "__main__":
    main()
