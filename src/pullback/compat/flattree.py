"""Grouped flat values, which is how the `ft_in` and `ft_out` of `scan_p` divide its operands."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FlatTree:
    """A tuple whose elements are leaves or other `FlatTree`s. Its length counts the leaves."""

    elts: tuple[Any, ...]

    @property
    def vals(self) -> list[Any]:
        return [leaf for x in self.elts for leaf in (x if isinstance(x, FlatTree) else [x])]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.vals)

    def __len__(self) -> int:
        return len(self.vals)

    def __repr__(self) -> str:
        return repr(self.elts)

    def unpack(self) -> tuple[Any, ...]:
        return self.elts

    def update(self, leaves: Iterable[Any]) -> "FlatTree":
        """Return a tree of the same structure that holds `leaves`."""
        remaining = iter(leaves)
        return pack(
            x.update(itertools.islice(remaining, len(x))) if isinstance(x, FlatTree)
            else next(remaining)
            for x in self.elts
        )  # fmt: skip


def pack(elements: Iterable[Any]) -> FlatTree:
    return FlatTree(tuple(elements))


def nones(count: int) -> FlatTree:
    return FlatTree((None,) * count)
