"""JAX's functions for the persistent compilation cache, which set PULLBACK_CACHE_DIR."""

import os

__all__ = ["reset_cache", "set_cache_dir"]

_VARIABLE = "PULLBACK_CACHE_DIR"
_INITIAL_DIRECTORY = os.environ.get(_VARIABLE)


def set_cache_dir(path: str | os.PathLike[str]) -> None:
    """Store compiled code in the directory `path`."""
    os.environ[_VARIABLE] = os.fspath(path)


def reset_cache() -> None:
    """Undo `set_cache_dir`. No file is deleted."""
    if _INITIAL_DIRECTORY is None:
        os.environ.pop(_VARIABLE, None)
    else:
        set_cache_dir(_INITIAL_DIRECTORY)
