"""`jaxreg verify`: autodiff against the hand-derived formulas, on this machine's device."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import typer
lazy from rich import box
lazy from rich.console import Console
lazy from rich.table import Table

from jaxreg.cli import options
from jaxreg.cli.output import to_json
from jaxreg.cli.terminal import show_progress
lazy from jaxreg import analytic, losses
lazy from jaxreg.checking import DerivativeReport, check_derivatives


def _generate_cases() -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """Yield the name of each loss, the evaluation point, and its other arguments."""
    rng = np.random.default_rng(0)
    X, coef, y = rng.normal(size=(40, 4)), rng.normal(size=4) / 2, rng.normal(size=40)
    yield "squared_error", coef, (X, y)
    yield "ridge_loss", coef, (X, y, 0.7)
    yield "logistic_loss", coef, (X, 1.0 * (y > 0), 0.1)
    yield "poisson_loss", coef, (X, np.round(np.exp(y)), 0.1)
    yield "multinomial_loss", rng.normal(size=(4, 3)) / 2, (X, np.arange(40.0) % 3, 0.1)
    yield "gaussian_log_likelihood", (coef, np.array(1.5)), (X, y)


def _check_loss(name: str, point: Any, arguments: tuple[Any, ...]) -> DerivativeReport:
    def bind(function: Any) -> Any:
        return lambda x: function(*(x if isinstance(x, tuple) else (x,)), *arguments)

    loss = jax.jit(bind(getattr(losses, name)))
    grad, hessian = (bind(getattr(analytic, f"{name}_{kind}")) for kind in ("gradient", "hessian"))
    return check_derivatives(loss, jax.tree.map(jnp.asarray, point), grad=grad, hessian=hessian)


def run_verify(as_json: options.Json = False) -> None:
    """Check each loss's gradient and Hessian on this machine's device, in float64 and float32."""
    reports = []
    with show_progress("Checking derivatives") as report_progress:
        cases = [(is_x64, *case) for is_x64 in (True, False) for case in _generate_cases()]
        for is_x64, name, point, arguments in cases:
            with jax.enable_x64(is_x64):
                reports.append((name, _check_loss(name, point, arguments)))
            report_progress(advance=1, total=len(cases))
    device, ok = jax.devices()[0].device_kind, all(report.ok for _, report in reports)
    failures = [f"{name}: {report}" for name, report in reports if not report.ok]
    if as_json:
        fields = {"ok": ok, "device": device, "jax": jax.__version__, "checks": len(reports)}
        typer.echo(to_json(fields | {"failures": failures}))
    else:
        table = Table("loss", "precision", "result", "of the tolerance", box=box.SIMPLE_HEAD)
        for name, report in reports:
            used = max(abs(c.autodiff - c.reference) / c.tolerance for c in report.comparisons)
            table.add_row(name, str(report.dtype), "ok" if report.ok else "FAIL", f"{used:.1%}")
        Console().print(table)
        conclusion = "All derivatives agree" if ok else "Some derivatives DISAGREE"
        typer.echo("\n".join([*failures, f"{conclusion} on {device}, with JAX {jax.__version__}."]))
    raise typer.Exit(0 if ok else 1)
