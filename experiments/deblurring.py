"""Does the corner of the L-curve give a good λ for Tikhonov deblurring?"""

import numpy as np
from harness import main

import jaxreg


def experiment(figure, rng, small):
    size, lams = 60 if small else 200, np.logspace(-8, 5, 105)
    t = np.linspace(0, 1, size)
    truth = np.exp(-(((t - 0.3) / 0.07) ** 2)) + 0.6 * np.exp(-(((t - 0.65) / 0.04) ** 2))
    blur = np.exp(-(((t[:, None] - t) / 0.07) ** 2))
    blur /= blur.sum(1).max()
    seen = blur @ truth + 0.005 * rng.normal(size=size)
    smoothness = jaxreg.difference_operator(size)
    path = jaxreg.ridge_path(blur, seen, lams, tikhonov=smoothness, intercept=False)

    dx, dy = (np.gradient(np.log(norms)) for norms in (path.residual_norm, path.penalty_norm))
    corner = np.argmax((dx * np.gradient(dy) - dy * np.gradient(dx)) / np.hypot(dx, dy) ** 3)
    errors = np.linalg.norm(path.coef - truth, axis=1) / np.linalg.norm(truth)

    left, right = figure.subplots(1, 2)
    jaxreg.plot.l_curve(path, ax=left)
    left.plot(path.residual_norm[corner], path.penalty_norm[corner], "ro")
    for label, signal in {"truth": truth, "seen": seen, "at the corner": path.coef[corner]}.items():
        right.plot(t, signal, label=label)
    right.legend()
    return {
        "error of the blurred signal": np.linalg.norm(seen - truth) / np.linalg.norm(truth),
        "error at the corner": errors[corner],
        "error at the best λ": errors.min(),
    }


if __name__ == "__main__":
    main(experiment)
