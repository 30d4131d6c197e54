"""Run an experiment: print its question and its numbers, and save its figure."""

import argparse
import inspect
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure


def run(experiment, folder, small=False, seed=0):
    """`experiment(figure, rng, small)` draws, and returns its numbers by name."""
    module, figure = inspect.getmodule(experiment), Figure((9, 3.8), layout="constrained")
    with jax.enable_x64(True):
        numbers = experiment(figure, np.random.default_rng(seed), small)
    question, file = module.__doc__.splitlines()[0], Path(folder, Path(module.__file__).stem)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.suptitle(question)
    figure.savefig(file.with_suffix(".png"), dpi=110)
    print(f"{question}  ({file}.png)")
    print(*(f"  {name}: {float(value):.4g}" for name, value in numbers.items()), "", sep="\n")
    return numbers


def main(*experiments):
    parser = argparse.ArgumentParser()
    parser.add_argument("--output", default="figures", help="the folder for the figures")
    parser.add_argument("--small", action="store_true", help="fewer repeats, and smaller data")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for experiment in experiments:
        run(experiment, arguments.output, arguments.small, arguments.seed)
