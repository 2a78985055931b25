"""Run-time checks whose failures are returned as values, so they compose with every transform."""

from pullback.experimental.checkify.assertions import check, debug_check
from pullback.experimental.checkify.errors import Error, check_error, init_error
from pullback.experimental.checkify.sites import (
    ErrorCategory,
    JaxRuntimeError,
    all_checks,
    automatic_checks,
    div_checks,
    float_checks,
    index_checks,
    nan_checks,
    user_checks,
)
from pullback.experimental.checkify.transform import checkify

__all__ = [
    "Error", "ErrorCategory", "JaxRuntimeError", "all_checks", "automatic_checks", "check",
    "check_error", "checkify", "debug_check", "div_checks", "float_checks", "index_checks",
    "init_error", "nan_checks", "user_checks",
]  # fmt: skip
