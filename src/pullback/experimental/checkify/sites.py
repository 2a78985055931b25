"""The categories of checks, and the static description of one check."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pullback.core.errors import format_source
from pullback.core.source_info import Source
from pullback.core.tree import PyTreeDef


class JaxRuntimeError(ValueError):
    """The exception for a failed check."""


class ErrorCategory(enum.Enum):
    """A kind of check that `checkify` can enable."""

    USER = enum.auto()
    NAN = enum.auto()
    INDEX = enum.auto()
    DIVISION = enum.auto()


user_checks = frozenset({ErrorCategory.USER})
nan_checks = frozenset({ErrorCategory.NAN})
index_checks = frozenset({ErrorCategory.INDEX})
div_checks = frozenset({ErrorCategory.DIVISION})
float_checks = nan_checks | div_checks
automatic_checks = float_checks | index_checks
all_checks = automatic_checks | user_checks


@dataclass(frozen=True)
class CheckSite:
    """The static description of one check."""

    category: ErrorCategory
    message: str
    """A template for `str.format`."""
    argument_tree: PyTreeDef
    """The structure of the template's (args, kwargs)."""
    source: Source | None

    def format_message(self, values: Sequence[Any]) -> str:
        args, kwargs = self.argument_tree.unflatten(values)
        message = self.message.format(*args, **kwargs)
        return f"{message}\n  {format_source(self.source)}" if self.source else message
