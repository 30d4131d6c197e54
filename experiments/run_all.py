"""Run every experiment."""

from importlib import import_module

from harness import main

NAMES = (
    *("sampling", "variance_bias", "coverage_of_intervals", "collinearity", "convergence"),
    *("gradient_rows", "finite_differences", "double_descent", "deblurring", "many_lams"),
)

if __name__ == "__main__":
    main(*(import_module(name).experiment for name in NAMES))
