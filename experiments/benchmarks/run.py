"""Time jaxreg against its peers at equal accuracy, and print a Markdown table per workload.

Each measurement runs in a fresh process, one at a time. A peer gets the loosest tolerance at
which every result is within 1e-6 of the reference. It is given up once a run takes longer than
--timeout-factor times the fastest peer so far, because tighter tolerances only take longer.
"""

import argparse
import json
import os
import pickle
import platform
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
from contenders import contenders, has_glmnet
from timing import largest_error, peak_megabytes
from workloads import WORKLOADS

ACCURACY = 1e-6


def measure(folder, model, name, tol, limit):
    """In the child process: the first call, and then warm ones if it was accurate."""
    with Path(folder, "data").open("rb") as file:
        X, y, lams, expected = pickle.load(file)
    run = contenders(model)[name][0](tol)

    def timed():
        start = time.perf_counter()
        result = run(X, y, lams)
        return result if isinstance(result, tuple) else (result, time.perf_counter() - start)

    watchdog = threading.Timer(limit, os.killpg, (0, signal.SIGKILL))  # takes R down too
    watchdog.daemon = True
    watchdog.start()
    coef, first = timed()
    watchdog.cancel()
    error = None if coef is None else largest_error(coef, expected)
    found = {"first": first, "error": error, "tol": tol}
    deadline = time.perf_counter() + 3
    for _ in range(15):
        if (error is not None and not error <= ACCURACY) or time.perf_counter() > deadline:
            break
        found["warm"] = min(found.get("warm", np.inf), timed()[1])
    who = resource.RUSAGE_CHILDREN if name == "glmnet" else resource.RUSAGE_SELF
    print(json.dumps(found | {"memory": peak_megabytes(who)}), flush=True)


def measure_apart(job, limit):
    """`measure` in a fresh process, or None if its first call passes the time limit."""
    command = [sys.executable, __file__, "--measure", json.dumps([*job, limit])]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    output, _ = child.communicate()
    if child.returncode == -signal.SIGKILL:
        return None
    if child.returncode:
        raise RuntimeError(f"{job[2]} failed.")
    return json.loads(output.splitlines()[-1])


def race(folder, model, name, tolerances, limit):
    """The result at the loosest accurate tolerance, or the last attempt."""
    found = {"error": None}
    for tol in tolerances:
        attempt = measure_apart((folder, model, name, tol), limit)
        if attempt is None:
            return {"limit": limit, "error": found["error"]}
        found = attempt
        if "warm" in found:
            break
    return found


def format_row(name, found, fastest):
    error = "" if found["error"] is None else f"{found['error']:.0e}"
    if "warm" not in found:
        verdict = f"over {found['limit']:.0f}" if "limit" in found else "never accurate"
        return f"| {name} | {verdict} | | | {error} | | |"
    label = name + (f", tol {found['tol']:.0e}" if found["tol"] else "")
    times = f"{found['first']:.3g} | {found['warm']:.3g}"
    ratios = f"{fastest / found['first']:.3g}× | {fastest / found['warm']:.3g}×"
    return f"| {label} | {times} | {found['memory']:.0f} | {error} | {ratios} |"


def benchmark(key, arguments):
    workload = WORKLOADS[key]
    X, y = workload.make(np.random.default_rng(arguments.seed), arguments.scale)
    lams, results, fastest = workload.lams, {}, np.inf
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "data").open("wb") as file:
            pickle.dump((X, y, lams, workload.reference(X, y)), file, protocol=5)
        for name, (_, tolerances) in contenders(workload.model).items():
            is_selected = any(word in name for word in ["jaxreg", *arguments.peers])
            is_skipped = any(word in name for word in arguments.skip)
            if is_skipped or not is_selected or (name == "glmnet" and not has_glmnet()):
                continue
            found = results[name] = race(
                folder,
                workload.model,
                name,
                tolerances,
                min(max(arguments.timeout_factor * fastest, 20), 600),
            )
            if "warm" in found and found["error"] is not None and "jaxreg" not in name:
                fastest = min(fastest, found["warm"], found["first"])
        on_device = ""
        if arguments.device and isinstance(X, np.ndarray):
            command = [
                sys.executable,
                Path(__file__).with_name("device.py"),
                folder,
                workload.model,
            ]
            for precision in ("float32", "float64"):
                on_device += subprocess.check_output([*command, precision], text=True)
    print(f"\n### {key}, {' × '.join(f'{size:,}' for size in X.shape)}\n")
    print("| | First call, s | Warm, s | Peak MB | Error | Speed, first call | Speed, warm |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, found in results.items():
        print(format_row(name, found, fastest))
    print(on_device, end="", flush=True)


def has_accelerator():
    """Asked in another process, since JAX would keep most of the card's memory."""
    question = "import jax; print(jax.default_backend())"
    return subprocess.check_output([sys.executable, "-c", question], text=True).strip() != "cpu"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default"
    )
    parser.add_argument(
        "--peers", nargs="*", default=[""], help="only those whose names hold these words"
    )
    parser.add_argument("--skip", nargs="*", default=[], help="leave out those with these words")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the number of rows")
    parser.add_argument("--timeout-factor", type=float, default=1.5)
    parser.add_argument("--device", action="store_true", help="add a GPU's rows even on a CPU")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(*json.loads(arguments.measure))
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}")
    arguments.device |= has_accelerator()
    versions = {found.name: found.version for found in distributions()}
    wanted = ("jax", "numpy", "scikit-learn", "glum", "statsmodels", "himalaya")
    libraries = ", ".join(f"{name} {versions[name]}" for name in wanted if name in versions)
    python = platform.python_version()
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {python}, {libraries}")
    for key in arguments.workloads or WORKLOADS:
        benchmark(key, arguments)


if __name__ == "__main__":
    main()
