"""Flattening of a function for differentiation, and validation of its arguments and results."""

from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from pullback.core import dtypes, tree
from pullback.core.errors import make_error
from pullback.core.tracing import tracing
from pullback.core.tree import PyTree
from pullback.core.types import ArrayType
from pullback.interpreters.jvp import JVPTrace
from pullback.transforms.arguments import (
    FlattenedFunction,
    Function,
    as_arrays,
    as_positions,
    describe_non_pair,
    list_named_arguments,
    list_named_leaves,
)
from pullback.transforms.variables import store_assigned_copies


class DifferentiatedFunction(FlattenedFunction):
    """`f` on flat arrays. With `has_aux`, the primals of its second result are stored in `aux`."""

    aux: PyTree = None

    def __init__(
        self, f: Function, args: Sequence[PyTree], description: str, has_aux: bool
    ) -> None:
        leaves, in_tree = tree.flatten(tuple(args))
        super().__init__(f, in_tree, description)
        self._args, self._has_aux = args, has_aux
        self.primals = as_arrays(leaves, description, self.list_named_arguments)

    def list_named_arguments(self) -> list[tuple[str, PyTree]]:
        """Return a (name, value) pair for each differentiated argument, for error messages."""
        return list_named_arguments(self.f, self._args, {})

    def call_unflattened(self, args: Sequence[PyTree]) -> PyTree:
        trace, result = tracing.trace, self.f(*args)
        if trace.assigned_variables:
            store_assigned_copies(trace, self._args, args)
        if not self._has_aux:
            return result
        check_aux_pair(result, self.description)
        assert isinstance(trace, JVPTrace)
        leaves, aux_tree = tree.flatten(result[1])
        self.aux = aux_tree.unflatten(trace.split(leaves)[0])
        return result[0]


class ArgnumsFunction(DifferentiatedFunction):
    """`fun` as a function of the arguments at `argnums`, with the other arguments fixed."""

    def __init__(
        self, fun: Function, argnums: int | tuple[int, ...], args: Sequence[Any],
        kwargs: dict[str, Any], description: str, has_aux: bool = False,
    ) -> None:  # fmt: skip
        positions = as_positions(argnums, len(args), description)
        self._call, self._has_tuple_argnums = (fun, args, positions), isinstance(argnums, tuple)

        def call_with_selected(*selected_args: Any) -> Any:
            all_args = list(args)
            for position, x in zip(positions, selected_args):
                all_args[position] = x
            return fun(*all_args, **kwargs)

        super().__init__(call_with_selected, [args[i] for i in positions], description, has_aux)

    def list_named_arguments(self) -> list[tuple[str, PyTree]]:
        fun, args, positions = self._call
        return [list_named_arguments(fun, args, {})[i] for i in positions]

    def unflatten_like_arguments(self, leaves: Iterable[Any]) -> PyTree:
        """Unflatten `leaves` like the selected argument, or like a tuple if `argnums` is one."""
        values = self.in_tree.unflatten(leaves)
        return values if self._has_tuple_argnums else values[0]

    def check_inputs(self, holomorphic: bool = False, allow_int: bool = False) -> None:
        """Raise TypeError if the dtype of a selected argument is not differentiable."""
        for i, x in enumerate(self.primals):
            kind = dtypes.get_kind(x.aval.dtype)
            if kind == "c" or (not holomorphic and (kind == "f" or allow_int)):
                continue
            name, expected_kind = (
                list_named_leaves(self.list_named_arguments())[i][0],
                "complex" if holomorphic else "float",
            )
            message = (
                f"{self.description} needs {expected_kind} arguments, but `{name}` has dtype "
                f"{x.dtype}."
            )
            fix = "Write 2.0 for 2, or use .astype(float). allow_int=True gives it a zero gradient."
            raise make_error(TypeError, message, fix="" if holomorphic else fix)


class DerivativeOrigin(NamedTuple):
    """How a function was made: as `transform(fun, argnums, has_aux, holomorphic)`."""

    transform: Callable[..., Function]
    fun: Function
    argnums: int | Sequence[int]
    has_aux: bool
    holomorphic: bool
    code: CodeType
    """The code of the function itself, which a wrapper that copies its attributes does not have."""


def mark_derivative(derivative: Any, *origin: Any) -> Function:
    """Return `derivative`, with the `origin` from which a second derivative can find its primal."""
    derivative._derivative_origin = DerivativeOrigin._make((*origin, derivative.__code__))
    return derivative  # type: ignore[no-any-return]


def get_derivative_origin(fun: Function) -> DerivativeOrigin | None:
    """Return how `fun` was made, if it is the result of `grad`, `jacfwd` or `jacrev`."""
    origin = vars(fun).get("_derivative_origin") if type(fun) is FunctionType else None
    return origin if origin and origin.code is fun.__code__ else None


def check_aux_pair(result: Any, description: str) -> Any:
    """Return `result`, or raise TypeError if it is not the pair that `has_aux` requires."""
    if returned := describe_non_pair(result):
        message = (
            f"With has_aux=True, {description} needs a pair (result, aux), but got {returned}."
        )
        raise make_error(TypeError, message, fix="Return both, or leave has_aux out.")
    return result


def check_output(y: ArrayType, description: str, holomorphic: bool) -> None:
    """Raise TypeError unless `y` is real floating-point, or complex if `holomorphic`."""
    kind = dtypes.get_kind(y.dtype)
    if kind != ("c" if holomorphic else "f"):
        expected_kind = "complex" if holomorphic else "real floating-point"
        fix = "If it is holomorphic, pass holomorphic=True; otherwise use vjp." * (kind == "c")
        raise make_error(
            TypeError, f"{description} needs a {expected_kind} result, but got {y}.", fix=fix
        )
