"""The paths at which JAX has the same object, such as a public name and its private definition."""

import functools
from pathlib import Path


@functools.cache
def _load_alias_groups() -> dict[str, list[str]]:
    """Return, for each dotted path in aliases.txt, all paths of its object, public ones first."""
    groups = {}
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        if not line.startswith("#"):
            prefixes, _, names = line.partition(":")
            for suffix in [f".{name}" for name in names.split()] or [""]:
                paths = [prefix + suffix for prefix in prefixes.split()]
                groups.update(dict.fromkeys(paths, paths))
    return groups


def get_aliases(path: str) -> list[str]:
    """Return the other dotted paths of the object that JAX has at `path`."""
    return [alias for alias in _load_alias_groups().get(path, ()) if alias != path]


@functools.cache
def get_alias_modules() -> frozenset[str]:
    """Return the name of each module that has an alias, and of each package that contains one."""
    parts = {tuple(path.split(".")[:-1]) for path in _load_alias_groups()}
    return frozenset(".".join(p[: end + 1]) for p in parts for end in range(len(p)))
