"""The operands and results of a jaxpr's equations."""

import dataclasses
from typing import Any

from pullback.core.graph import Var
from pullback.core.types import ArrayType


@dataclasses.dataclass(frozen=True, eq=False)
class Literal:
    """A scalar constant among the operands of an equation."""

    val: Any
    aval: ArrayType


class DropVar(Var):
    """A result that nothing reads."""

    __slots__ = ()


Atom = Var | Literal
