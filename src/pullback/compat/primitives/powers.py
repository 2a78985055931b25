"""Recognizing `x ** n`, which pullback traces as repeated squaring, as one `integer_pow_p`."""

from collections import Counter
from collections.abc import Sequence

from pullback.compat.atoms import Atom
from pullback.compat.jaxprs import JaxprEqn
from pullback.compat.primitives.base import PRIMITIVES


def fold_integer_powers(equations: list[JaxprEqn], outputs: Sequence[object]) -> list[JaxprEqn]:
    """Return `equations` with each chain that computes a power above 2 replaced by one equation."""
    use_counts = Counter([*outputs, *(atom for equation in equations for atom in equation.invars)])
    powers: dict[Atom, tuple[Atom, int]] = {}  # (base, exponent), if only one equation reads it.
    definitions: dict[object, JaxprEqn] = {}
    for equation in equations:
        is_square = equation.primitive is PRIMITIVES["square"]
        if not is_square and equation.primitive is not PRIMITIVES["mul"]:
            definitions[equation] = equation
            continue
        operand, result = equation.invars[0], equation.outvars[0]
        base, exponent = powers.get(operand, (operand, 1))
        if is_square or (exponent % 2 == 0 and equation.invars[1] is base):
            exponent = 2 * exponent if is_square else exponent + 1
            if use_counts[result] == 1:
                powers[result] = base, exponent
            if exponent > 2:
                del definitions[operand]
                equation = equation.replace(
                    primitive=PRIMITIVES["integer_pow"], invars=[base], params={"y": exponent}
                )
        definitions[result] = equation
    return list(definitions.values())
