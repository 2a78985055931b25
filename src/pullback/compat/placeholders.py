"""Placeholders for names that libraries import from JAX and pullback does not implement."""

from typing import Any, NoReturn

from pullback.core.errors import make_error


class _UnsupportedAttributeError(NotImplementedError, AttributeError):
    """Also an `AttributeError`, so that code which only probes an object finds nothing."""


def _raise_unsupported(name: str, error_type: type[Exception] = NotImplementedError) -> NoReturn:
    fix = "The name exists only so that libraries that mention it can be imported."
    raise make_error(error_type, f"{name} is not supported by pullback.", fix=fix)


class Placeholder(type):
    """A metaclass, so that a placeholder works as a base class, annotation or `isinstance` type."""

    qualified_name: str
    is_callable: bool
    """Whether a call succeeds, returning an object that raises when it is used."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(cls) if cls.is_callable else _raise_unsupported(cls.qualified_name)  # type: ignore[arg-type]

    def __getattr__(cls, attribute: str) -> NoReturn:
        # NumPy would take a class that merely has no `dtype` to mean the dtype `object`.
        _raise_unsupported(
            cls.qualified_name,
            NotImplementedError if attribute == "dtype" else _UnsupportedAttributeError,
        )


def make_placeholder(name: str, is_callable: bool) -> Placeholder:
    """Return a placeholder class for the dotted `name`."""
    module, _, short_name = name.rpartition(".")
    members = {
        "__module__": module, "qualified_name": name, "is_callable": is_callable,
        "__call__": lambda *args, **kwargs: _raise_unsupported(name),
        "__getattr__": lambda self, attribute: _raise_unsupported(name, _UnsupportedAttributeError),
    }  # fmt: skip
    return Placeholder(short_name, (), members)
