"""Building, checking and describing jaxprs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from pullback.compat.atoms import Atom
from pullback.compat.jaxprs import Effect, Jaxpr, JaxprEqn, SourceInfo, subjaxprs
from pullback.compat.primitives.base import JaxPrimitive
from pullback.core.errors import make_error
from pullback.core.graph import Var
from pullback.core.types import ArrayType

Effects = set[Effect]


class JaxprTypeError(TypeError):
    """A jaxpr is malformed."""


class DebugInfo(NamedTuple):
    """Describes a traced function, for error messages."""

    traced_for: str
    func_src_info: str
    arg_names: tuple[str, ...] | None
    result_paths: Any


def gensym() -> Callable[[ArrayType], Var]:
    """Return a function that creates a fresh variable of a given type."""
    return Var


def new_jaxpr_eqn(
    invars: Sequence[Atom], outvars: Sequence[Var], primitive: Any, params: dict[str, Any],
    effects: Iterable[Effect], source_info: SourceInfo | None = None, ctx: Any = None,
) -> JaxprEqn:  # fmt: skip
    source_info = source_info or SourceInfo()
    return JaxprEqn(invars, outvars, primitive, params, frozenset(effects), source_info, ctx)


def check_jaxpr(jaxpr: Jaxpr) -> None:
    """Raise `JaxprTypeError` unless each variable is defined once, before use, with its type."""
    defined: set[Var] = set()

    def define_variables(variables: Iterable[Var], context: object) -> None:
        for var in variables:
            if var in defined:
                raise make_error(JaxprTypeError, f"A variable is defined again in: {context}")
            defined.add(var)

    def check_defined(atoms: Iterable[Atom], context: object) -> None:
        if any(isinstance(atom, Var) and atom not in defined for atom in atoms):
            raise make_error(JaxprTypeError, f"An undefined variable is used in: {context}")

    define_variables(jaxpr.all_invars, "the inputs")
    for equation in jaxpr.eqns:
        check_defined(equation.invars, equation)
        _check_result_types(equation)
        define_variables(equation.outvars, equation)
    check_defined(jaxpr.outvars, "the outputs")
    for subjaxpr in subjaxprs(jaxpr):
        check_jaxpr(subjaxpr)


def _check_result_types(equation: JaxprEqn) -> None:
    primitive = equation.primitive
    infer_types = (
        primitive.infer_types if isinstance(primitive, JaxPrimitive) else primitive.abstract_eval
    )
    result = infer_types(*[atom.aval for atom in equation.invars], **equation.params)
    expected = [
        (tuple(t.shape), t.dtype) for t in (result if primitive.multiple_results else [result])
    ]
    if expected != [(var.aval.shape, var.aval.dtype) for var in equation.outvars]:
        raise make_error(JaxprTypeError, f"The result type should be {result} in: {equation}")


def summarize(source_info: SourceInfo, num_frames: int = 1) -> str:
    """Return the file, line and function of `source_info`, which records only one frame."""
    return source_info.format_location()
