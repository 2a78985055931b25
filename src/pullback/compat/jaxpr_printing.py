"""The text format of jaxprs. A jaxpr or an equation takes one line if it fits the width."""

import string
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pullback.compat.atoms import Atom, DropVar, Literal
from pullback.core.graph import Var

if TYPE_CHECKING:
    from pullback.compat.jaxprs import JaxprEqn

_DEFAULT_WIDTH = 80


class PrintableJaxpr:
    """The base class of `Jaxpr`, by which the printer recognizes one among parameters."""

    def pretty_print(
        self, *, source_info: bool = False, print_shapes: bool = True,
        custom_pp_eqn_rules: bool = True, name_stack: bool = False, print_effects: bool = False,
        width: int = _DEFAULT_WIDTH, use_color: bool | None = None,
    ) -> str:  # fmt: skip
        """Return the text of this jaxpr, which has no colors whatever `use_color` is.

        `source_info` and `name_stack` add a comment to each equation. Without
        `custom_pp_eqn_rules`, every parameter is printed.
        """
        printer = JaxprPrinter(
            source_info, print_shapes, custom_pp_eqn_rules, name_stack, print_effects
        )
        return printer.format_jaxpr(self, width)

    def __repr__(self) -> str:
        return self.pretty_print()


class JaxprPrinter:
    """Formats jaxprs, and names their variables in order of appearance.

    A `width` is the number of columns available, or None to require a single line.
    """

    def __init__(
        self, show_sources: bool = False, show_types: bool = True, abbreviate_params: bool = True,
        show_name_stacks: bool = False, show_effects: bool = False,
    ) -> None:  # fmt: skip
        self.show_sources, self.show_name_stacks = show_sources, show_name_stacks
        self.show_types, self.show_effects = show_types, show_effects
        self.abbreviate_params = abbreviate_params
        self.names: dict[Var, str] = {}

    def format_atom(self, atom: Atom) -> str:
        if isinstance(atom, Literal):
            return f"{atom.val}:{atom.aval}" if self.show_types else str(atom.val)
        if isinstance(atom, DropVar):
            return "_"
        return self.names.setdefault(atom, _format_base26(len(self.names)))

    def format_declarations(self, variables: Iterable[Var]) -> str:
        return " ".join(
            self.format_atom(var) + f":{var.aval}" * self.show_types for var in variables
        )

    def format_parameter(self, name: str, value: Any, width: int | None) -> str:
        if isinstance(value, PrintableJaxpr):
            return self.format_jaxpr(value, width, prefix=f"{name}=")
        if isinstance(value, tuple) and any(isinstance(x, PrintableJaxpr) for x in value):
            items = [self.format_jaxpr(jaxpr, _reduce_width(width, 2)) for jaxpr in value]
            return f"{name}=({_join_items(items, width)})"
        return f"{name}={value}"

    def select_params(self, equation: "JaxprEqn") -> dict[str, Any]:
        """Return the parameters to print. By default they omit those that are None or all None."""
        params = dict(sorted(equation.params.items()))
        if not self.abbreviate_params:
            return params
        if summarize_params := getattr(equation.primitive, "summarize_params", None):
            params = summarize_params(params)
        return {
            name: value
            for name, value in params.items()
            if value is not None
            and not (type(value) is tuple and value and all(x is None for x in value))
        }

    def format_equation(self, equation: "JaxprEqn", width: int | None = _DEFAULT_WIDTH) -> str:
        if width is not None and len(line := self.format_equation(equation, None)) <= width:
            return line
        results = [self.format_declarations(equation.outvars), "="] if equation.outvars else []
        items = [
            self.format_parameter(name, value, _reduce_width(width, 2))
            for name, value in self.select_params(equation).items()
        ]
        operation = f"{equation.primitive}" + f"[{_join_items(items, width)}]" * bool(items)
        return " ".join([*results, operation, *map(self.format_atom, equation.invars)])

    def format_comment(self, equation: "JaxprEqn") -> str:
        info = equation.source_info
        parts = [f"[{info.name_stack}]"] * self.show_name_stacks
        parts += [info.format_location()] * self.show_sources
        return f"  # {' '.join(parts)}" if parts else ""

    def format_jaxpr(self, jaxpr: Any, width: int | None, prefix: str = "") -> str:
        if width is not None and not (self.show_sources or self.show_name_stacks):
            line = self.format_jaxpr(jaxpr, None, prefix)
            if len(line) <= width:
                return line
        constants, inputs = map(self.format_declarations, (jaxpr.constvars, jaxpr.invars))
        header = f"{prefix}{{ lambda {constants}; {inputs}. let"
        equations = [self.format_equation(eqn, _reduce_width(width, 4)) for eqn in jaxpr.eqns]
        outputs = ", ".join(map(self.format_atom, jaxpr.outvars)) + "," * (len(jaxpr.outvars) == 1)
        effects = f" : {{ {', '.join(map(str, jaxpr.effects))} }}" * self.show_effects
        footer = f"in ({outputs}){effects} }}"
        if width is None:
            return f"{header} {'; '.join(equations)} {footer}"
        lines = [
            textwrap.indent(text + self.format_comment(equation), "    ")
            for text, equation in zip(equations, jaxpr.eqns)
        ]
        return "\n".join([header, *lines, f"  {footer}"])


def _reduce_width(width: int | None, indentation: int) -> int | None:
    return None if width is None else width - indentation


def _join_items(items: list[str], width: int | None) -> str:
    """Join `items` on one line if `width` is None, and otherwise on an indented line each."""
    if width is None:
        return " ".join(items)
    return "\n" + textwrap.indent("\n".join(items), "  ") + "\n"


def _format_base26(index: int) -> str:
    quotient, digit = divmod(index, 26)
    return (_format_base26(quotient) if quotient else "") + string.ascii_lowercase[digit]
