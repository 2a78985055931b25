"""Operations on tuples with one entry per axis: shapes, indices and permutations."""

from collections.abc import Container, Iterable, Sequence


def insert_item[T](items: Sequence[T], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index:])


def replace_item[T](items: Sequence[T], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index + 1 :])


def remove_items[T](items: Iterable[T], indices: Container[int]) -> tuple[T, ...]:
    return tuple([item for index, item in enumerate(items) if index not in indices])


def take_items[T](items: Sequence[T], indices: Iterable[int]) -> tuple[T, ...]:
    return tuple([items[index] for index in indices])


def invert_permutation(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def partition[T](flags: Iterable[object], items: Iterable[T]) -> tuple[list[T], list[T]]:
    """Return the items whose flag is false, and those whose flag is true."""
    parts: tuple[list[T], list[T]] = ([], [])
    for flag, item in zip(flags, items, strict=True):
        parts[bool(flag)].append(item)
    return parts


def merge[T](flags: Iterable[object], false: Iterable[T], true: Iterable[T]) -> list[T]:
    """Interleave `false` and `true` according to `flags`. The inverse of `partition`."""
    parts = iter(false), iter(true)
    return [next(parts[bool(flag)]) for flag in flags]
