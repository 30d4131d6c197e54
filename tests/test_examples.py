"""The examples in the docstrings, the README and the docs, and the README's script."""

import doctest
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxreg

ROOT = Path(__file__).parents[1]
MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(jaxreg.__path__, "jaxreg.")
]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "module",
    [module for module in MODULES if ">>>" in Path(module.__file__).read_text("utf-8")],
    ids=lambda module: module.__name__,
)
def test_docstrings(module):
    failed, attempted = doctest.testmod(module, extraglobs={"jaxreg": jaxreg, "np": np})
    assert attempted
    assert not failed


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```pycon" in page.read_text("utf-8")],
    ids=lambda page: page.stem,
)
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "\n".join(re.findall("```pycon\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    # Blank lines may stand in printed tables, and need no marker.
    text = re.sub(r"\n\n(?!>>>|$)", "\n<BLANKLINE>\n", text)
    test = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    failed, attempted = runner.run(test)
    assert attempted
    assert not failed


def test_every_public_function_has_a_signature():
    public = [getattr(module, name) for module in (jaxreg, jaxreg.plot) for name in module.__all__]
    assert all(inspect.signature(call).parameters for call in filter(inspect.isfunction, public))


def test_the_sweep_script(tmp_path):
    command = [sys.executable, "-X", "utf8", ROOT / "experiments" / "sweep.py"]
    output = subprocess.check_output(command, cwd=tmp_path, encoding="utf-8")
    assert output.count("100 of 100 fits converged") == 2
    assert (tmp_path / "paths.png").read_bytes().startswith(b"\x89PNG")
