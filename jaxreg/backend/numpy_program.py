"""Evaluate the jaxpr of a function of one row on all rows at once, with NumPy's ufuncs.

JAX traces and differentiates the function once; nothing is compiled. A value in the jaxpr is a
scalar, or a vector over the classes of the row. NumPy's broadcasting supplies the axes of the
rows, and makes the program independent of the number of classes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr
from scipy import special

type Operation = Callable[..., Any]


class UnsupportedOperationError(NotImplementedError):
    """The jaxpr has a primitive or a shape that has no counterpart here."""


def _log1p(x: np.ndarray) -> np.ndarray:
    """NumPy vectorizes only `log` in float32. The quotient restores what 1 + x rounds away."""
    if x.dtype != np.float32 or x.size < 1024:
        return np.log1p(x)
    total = 1 + x
    return np.log(total) + np.fmin((x - (total - 1)) / total, 1)


def _select(condition: np.ndarray, if_false: np.ndarray, if_true: np.ndarray) -> np.ndarray:
    return np.where(condition, if_true, if_false)


def _convert(dtype: np.dtype, x: np.ndarray) -> np.ndarray:
    return x.astype(dtype, copy=False)


def _raise_to(exponent: int, x: np.ndarray) -> np.ndarray:
    return x**exponent


_UFUNC_NAMES = "abs acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh exp exp2 expm1 floor"
_UFUNC_NAMES += " log pow sign sin sinh sqrt square tan tanh"
_OPERATIONS: dict[str, Operation] = {
    **{name: getattr(np, name) for name in _UFUNC_NAMES.split()},
    **{"add": np.add, "add_any": np.add, "sub": np.subtract, "neg": np.negative},
    **{"mul": np.multiply, "div": np.divide, "max": np.maximum, "min": np.minimum},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "is_finite": np.isfinite},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"erf": special.erf, "erfc": special.erfc, "logistic": special.expit},
    **{"lgamma": special.gammaln, "digamma": special.digamma},
    **{"log1p": _log1p, "rsqrt": lambda x: 1 / np.sqrt(x)},
    "one_minus_square": lambda x: (1 + x) * (1 - x),
}
_REDUCTIONS = {"reduce_sum": np.add, "reduce_max": np.maximum}
_IDENTITIES = {"broadcast_in_dim", "copy", "reshape", "squeeze", "stop_gradient"}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}  # the parameter that holds the body


@dataclass(frozen=True)
class _Instruction:
    """Register `target` receives `operation` of the registers `sources`."""

    target: int
    operation: Operation
    sources: tuple[int, ...]
    is_reduction: bool = False


@dataclass(frozen=True)
class Program:
    """Straight-line code.

    Attributes:
        registers: The initial values: constants, and None elsewhere. The inputs come first.
        instructions: Each with the registers that it is the last to read.
    """

    registers: list[Any]
    instructions: list[tuple[_Instruction, list[int]]]
    outputs: list[int]

    def run(self, inputs: Sequence[np.ndarray], class_axis: int | None) -> list[Any]:
        """The outputs, which may need broadcasting. The first input has every axis in full."""
        registers = [*inputs, *self.registers[len(inputs) :]]
        for instruction, released in self.instructions:
            arguments = [registers[source] for source in instruction.sources]
            if instruction.is_reduction:
                operand = np.broadcast_to(arguments[0], inputs[0].shape)
                result = instruction.operation(operand, class_axis, keepdims=True)
            else:
                result = instruction.operation(*arguments)
            registers[instruction.target] = result
            for source in released:  # so that the next result reuses memory that is in cache
                registers[source] = None
        return [registers[output] for output in self.outputs]


class Translation:
    """A jaxpr with its calls inlined, its constants folded and its repeated equations merged.

    Raises:
        UnsupportedOperationError: NumPy cannot evaluate the jaxpr in this way.
    """

    def __init__(self, traced: ClosedJaxpr) -> None:
        self._registers: list[Any] = [None] * len(traced.in_avals)
        self._instructions: list[_Instruction] = []
        self._known: dict[Any, int] = {}
        self._shapes = {(), (1,), traced.in_avals[0].shape}
        with np.errstate(all="ignore"):
            self._outputs = self._inline(traced, list(range(len(traced.in_avals))))

    def _allocate(self, key: Any, value: Any = None) -> int:
        if key not in self._known:
            self._known[key] = len(self._registers)
            self._registers.append(value)
        return self._known[key]

    def _add_constant(self, value: Any, dtype: Any = None) -> int:
        constant = np.array(value, dtype)
        if constant.ndim:
            raise UnsupportedOperationError("an array constant")
        return self._allocate((constant.dtype, constant.tobytes()), constant)

    def _inline(self, traced: ClosedJaxpr, arguments: list[int]) -> list[int]:
        jaxpr: Any = traced.jaxpr
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, traced.consts, strict=True):
            values[variable] = self._add_constant(constant, variable.aval.dtype)

        def read(atom: Any) -> int:
            return (
                self._add_constant(atom.val, atom.aval.dtype)
                if hasattr(atom, "val")
                else values[atom]
            )

        for equation in jaxpr.eqns:
            name, sources = equation.primitive.name, list(map(read, equation.invars))
            if any(variable.aval.shape not in self._shapes for variable in equation.outvars):
                raise UnsupportedOperationError(f"the shape of {name}")
            if name in _CALLS:
                results = self._inline(equation.params[_CALLS[name]], sources)
            else:
                results = [self._translate(name, equation, sources)]
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _translate(self, name: str, equation: Any, sources: list[int]) -> int:
        dtype = equation.outvars[0].aval.dtype
        operand: Any = equation.invars[0].aval if sources else None
        option: Any = None
        operation: Operation
        if name in _IDENTITIES or (name in _REDUCTIONS and operand.size == 1):
            return sources[0]
        if name in _REDUCTIONS:
            return self._emit(name, _REDUCTIONS[name].reduce, sources, is_reduction=True)
        if name == "convert_element_type":
            if operand.dtype == dtype:
                return sources[0]
            option, operation = dtype, partial(_convert, dtype)
        elif name == "integer_pow":
            option, operation = equation.params["y"], partial(_raise_to, equation.params["y"])
        elif name == "select_n" and len(sources) == 3:
            operation = _select
        elif name in _OPERATIONS and dtype.kind in "bf":  # JAX's integer division is another
            operation = _OPERATIONS[name]
        else:
            raise UnsupportedOperationError(name)
        constants = [self._registers[source] for source in sources]
        if all(constant is not None for constant in constants):
            return self._add_constant(operation(*constants), dtype)
        if name == "mul" and 1 in constants:  # a tangent of 1
            return sources[1 - constants.index(1)]
        return self._emit((name, option), operation, sources)

    def _emit(self, key: Any, operation: Operation, sources: list[int], **flags: bool) -> int:
        count = len(self._registers)
        target = self._allocate((key, *sources))
        if target == count:
            self._instructions.append(_Instruction(target, operation, tuple(sources), **flags))
        return target

    def extract(self, output_indices: Sequence[int]) -> Program:
        """The program for these outputs alone."""
        outputs = [self._outputs[index] for index in output_indices]
        live, kept = set(outputs), []
        for instruction in reversed(self._instructions):
            if instruction.target in live:
                kept.append((instruction, list(set(instruction.sources) - live)))
                live.update(instruction.sources)
        return Program(self._registers, kept[::-1], outputs)
