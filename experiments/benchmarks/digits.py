"""Print the correct digits of each library's least squares on NIST's certified problems.

The folder holds one JSON file per problem, with `X` (rows, without a column of ones), `y`,
`intercept`, and `certified` with `coef` and `stderr`, intercept first.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import statsmodels.api as sm
from sklearn.linear_model import LinearRegression

import jaxreg


def digits(found, certified):
    """Of the worst entry, up to the 15 that are certified; absolute where that entry is 0."""
    error = np.max(np.abs(found - np.array(certified)) / np.where(certified, np.abs(certified), 1))
    return f"{np.clip(-np.log10(error + 1e-99), 0, 15) + 0.0:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    files = sorted(parser.parse_args().folder.glob("*.json"))
    if not files:
        parser.error("the folder holds no JSON files")
    warnings.simplefilter("ignore")
    print(
        "| Problem | jaxreg | statsmodels | scikit-learn | jaxreg, errors | statsmodels, errors |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for file in files:
        case = json.loads(file.read_text())
        X, y, intercept = np.array(case["X"]), np.array(case["y"]), case["intercept"]
        ours = jaxreg.ols(X, y, intercept=intercept)
        theirs = sm.OLS(y, sm.add_constant(X) if intercept else X).fit()
        third = LinearRegression(fit_intercept=intercept).fit(X, y)
        params = ours.params, theirs.params, np.r_[[third.intercept_] * intercept, third.coef_]
        cells = [digits(found, case["certified"]["coef"]) for found in params]
        cells += [digits(found, case["certified"]["stderr"]) for found in (ours.stderr, theirs.bse)]
        print(f"| {file.stem} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
