"""`save` and `load`: pytrees in safetensors files, which hold named arrays and no code.

A leaf's name is its path with dots, such as "layers.0.kernel", which is how PyTorch names them too.

Format version 1 has no metadata, like a file from another library. Version 2 states its version in
the metadata, and adds an entry "<module>.__rng_state__" for each module with a random stream.
"""

import difflib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pullback import random
from pullback.core import dtypes, tree
from pullback.core.array import PYTHON_SCALARS, Array, Values, from_numpy
from pullback.core.errors import make_error
from pullback.core.tree import GetAttrKey, KeyPath, PyTree
from pullback.core.types import ShapeDtypeStruct, format_shape
from pullback.layers.module import Module
from pullback.random.generators import resolve_impl
from pullback.tensor_files import DTYPE_CODES, METADATA_KEY, read_tensors, write_tensors
from pullback.transforms.variables import Variable
from pullback.tree_util import keystr

_FORMAT_VERSION = "2"
_READABLE_VERSIONS = "1", "2"
_VERSION_KEY = "pullback_format_version"
_RNG_STATE_KEY = GetAttrKey("__rng_state__")


def save(path: str | os.PathLike[str], pytree: PyTree) -> None:
    """Write the leaves of `pytree` to `path`, replacing any existing file atomically."""
    if not isinstance(path, (str, os.PathLike)):
        message = f"save takes a path first, but got {type(path).__name__}."
        raise make_error(TypeError, message, fix="Write save(path, tree).")
    leaves = _collect_named_leaves(pytree) | dict(_find_rng_states(pytree))
    arrays = {name: _to_stored_array(name, _get_value(leaf)) for name, leaf in leaves.items()}
    write_tensors(path, arrays, {_VERSION_KEY: _FORMAT_VERSION})


def load(
    path: str | os.PathLike[str], like: PyTree = None, *, subset: bool = False, cast: bool = False
) -> PyTree:
    """Return a copy of `like` with the leaves in `path`, or a dict of them if `like` is None.

    Names, shapes and dtypes must all match, but with `subset` the file may hold other leaves, and
    with `cast` values are converted to the dtypes of `like`. A leaf may be a `ShapeDtypeStruct`.
    A variable or a layer that occurs several times in `like` is one object in the result too.
    """
    if like is None and (subset or cast):
        raise make_error(TypeError, "load needs `like` to take a subset or to cast.")
    arrays, metadata = read_tensors(path)
    if (version := metadata.get(_VERSION_KEY, "1")) not in _READABLE_VERSIONS:
        message = f"{path} has format version {version}, but the latest known is {_FORMAT_VERSION}."
        raise make_error(ValueError, message, fix="Upgrade pullback.")
    if like is None:
        return {name: from_numpy(arrays[name], arrays.pop(name).dtype) for name in sorted(arrays)}
    leaves = _collect_named_leaves(like)
    # Random streams are optional: a model for inference may omit its Dropout layers.
    leaf_names = [
        n for n in arrays if n in leaves or not (subset or n.endswith(_RNG_STATE_KEY.name))
    ]
    _check_names(path, {name: arrays[name] for name in leaf_names}, leaves)
    _check_shared_variables(path, arrays, leaves)
    for name, leaf in leaves.items() if cast else ():
        if hasattr(leaf, "dtype") and not _is_key(_get_value(leaf)):
            arrays[name] = _cast_values(name, arrays[name], leaf.dtype)
    return _TreeRestorer(path, arrays).restore_subtree(like, ())


def _cast_values(name: str, values: Values, dtype: dtypes.DType) -> Values:
    """Return `values` as `dtype`. Floats may be rounded, but no other change is allowed."""
    if values.dtype == dtype:
        return values
    kinds = dtypes.get_kind(values.dtype) + dtypes.get_kind(dtype)
    if kinds[0] != "c" or kinds == "cc":
        with np.errstate(all="ignore"):
            converted = values.astype(dtype)
            is_kept = (
                np.isfinite(converted) == np.isfinite(values)
                if kinds[1] in "fc"
                else converted == values
            )
        if is_kept.all():
            return converted
    message = f"The leaf `{name}` has {values.dtype} values that {dtype} cannot hold."
    raise make_error(ValueError, message, fix="Give it a wider dtype in `like`.")


def _format_name(key_path: KeyPath) -> str:
    return keystr(key_path, simple=True, separator=".")


def _get_value(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Variable) else leaf


def _collect_named_leaves(pytree: PyTree) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    paths: dict[str, str] = {}
    for path, leaf in tree.iterate_with_paths(pytree, lambda _, x: isinstance(x, Variable)):
        name = _format_name(path)
        if name in leaves or name == METADATA_KEY:
            other = paths.get(name, "the format's own metadata")
            message = (
                f"{tree.format_path(path)} and {other} would both be named {name!r} in a file."
            )
            raise make_error(ValueError, message, fix="Rename a key.")
        if _get_value(leaf) is not None:
            leaves[name], paths[name] = leaf, tree.format_path(path)
    return leaves


def _find_rng_states(pytree: PyTree, key_path: KeyPath = ()) -> Iterator[tuple[str, Variable]]:
    """Yield the entry name and the state of each random stream in `pytree`."""
    if isinstance(pytree, Module) and (state := pytree._get_rng_state()) is not None:
        yield _format_name((*key_path, _RNG_STATE_KEY)), state
    if tree.is_node(pytree):
        for key, child in tree.flatten_one_level(pytree)[0]:
            yield from _find_rng_states(child, (*key_path, key))


def _check_shared_variables(
    path: object, arrays: Mapping[str, Values], leaves: Mapping[str, Any]
) -> None:
    """Raise if `arrays` has different values for a variable that occurs twice in `leaves`."""
    first_names: dict[int, str] = {}
    for name, leaf in leaves.items():
        if isinstance(leaf, Variable) and (first := first_names.setdefault(id(leaf), name)) != name:
            a, b = arrays[first], arrays[name]
            if (a.dtype, a.shape) != (b.dtype, b.shape) or a.tobytes() != b.tobytes():
                message = f"`{first}` and `{name}` are one variable in `like`, but not in {path}."
                fix = "To load them separately, put a copy.deepcopy of one of them in `like`."
                raise make_error(ValueError, message, fix=fix)


class _TreeRestorer:
    """Copies a pytree with the leaves in `arrays`, keeping shared variables and modules shared."""

    def __init__(self, path: object, arrays: Mapping[str, Values]) -> None:
        self.path, self.arrays = path, arrays
        self.copies: dict[int, tuple[Any, Any]] = {}
        """Maps `id(original)` to (original, copy). The reference prevents reuse of the `id`."""

    def restore_subtree(self, like: PyTree, key_path: KeyPath) -> PyTree:
        if not isinstance(like, (Variable, Module)):
            return self._copy_node(like, key_path)
        if id(like) not in self.copies:
            self.copies[id(like)] = like, self._copy_node(like, key_path)
        return self.copies[id(like)][1]

    def _copy_node(self, like: PyTree, key_path: KeyPath) -> PyTree:
        if not tree.is_node(like):
            name = _format_name(key_path)
            return _restore_leaf(self.path, name, self.arrays[name], like)
        is_variable = isinstance(like, Variable)  # Its value has no name of its own.
        children = [
            self.restore_subtree(child, key_path if is_variable else (*key_path, key))
            for key, child in tree.flatten_one_level(like)[0]
        ]
        copy = tree.structure(like, lambda x: x is not like).unflatten(children)
        if isinstance(like, Module) and (state := like._get_rng_state()) is not None:
            name = _format_name((*key_path, _RNG_STATE_KEY))
            value = state.value
            if name in self.arrays:
                value = _restore_leaf(self.path, name, self.arrays[name], value)
            copy._set_rng_state(Variable(value, trainable=False, name=state.name))
        return copy


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, (Array, ShapeDtypeStruct)) and dtypes.get_kind(leaf.dtype) == "k"


def _to_stored_array(name: str, leaf: Any) -> Values:
    is_numeric = isinstance(leaf, (Array, np.ndarray, np.generic, *PYTHON_SCALARS))
    values = np.asarray(random.key_data(leaf) if _is_key(leaf) else leaf) if is_numeric else None
    if values is None or values.dtype.name not in DTYPE_CODES:
        type_name = type(leaf).__name__ if values is None else f"array of {values.dtype}"
        message = f"Cannot save the leaf `{name}`: safetensors holds no {type_name}."
        raise make_error(
            TypeError, message, fix="Convert it, leave it out, or make it a static field."
        )
    return values


def _check_names(path: object, stored: Mapping[str, Values], expected: Mapping[str, Any]) -> None:
    missing, extra = [n for n in expected if n not in stored], sorted({*stored} - {*expected})
    if missing or extra:
        details = [(repr(name), "is not in the file") for name in missing[:6]]
        details += [(repr(name), "is not in the tree") for name in extra[:6]]
        fix = "load(path) alone gives a dict of all that the file holds."
        if missing and (close_matches := difflib.get_close_matches(missing[0], extra, 1)):
            fix = f"Was {close_matches[0]!r} renamed to {missing[0]!r}? {fix}"
        elif not missing:
            fix = f"A layer or an optimizer must be built first. subset=True skips the rest.\n{fix}"
        message = f"{path} lacks {len(missing)} of the tree's leaves, and has {len(extra)} others."
        raise make_error(ValueError, message, *details, fix=fix)


def _restore_leaf(path: object, name: str, values: Values, leaf: Any) -> Any:
    if isinstance(leaf, (Array, ShapeDtypeStruct)):
        shape, dtype = leaf.shape, leaf.dtype
        if _is_key(leaf):
            shape, dtype = shape + resolve_impl(dtype).key_shape, dtypes.uint32
    else:
        shape, dtype = np.shape(leaf), _to_stored_array(name, leaf).dtype
    # A Python number, such as a count of steps, comes back from `jit` as an array.
    is_python_scalar = type(leaf) in PYTHON_SCALARS and values.dtype.kind == np.dtype(dtype).kind
    if values.shape != shape or (values.dtype != dtype and not is_python_scalar):
        raise make_error(
            ValueError,
            f"The leaf `{name}` does not match {path}.",
            ("in the file", f"{values.dtype}{format_shape(values.shape)}"),
            ("in the tree", f"{dtype}{format_shape(shape)}"),
            fix="To convert it, pass cast=True." * (values.shape == shape),
        )
    if is_python_scalar:
        return values.item()
    if isinstance(leaf, (np.ndarray, np.generic)):
        return values.copy()[()] if isinstance(leaf, np.generic) else values.copy()
    array = from_numpy(values, values.dtype)
    return random.wrap_key_data(array, dtype=leaf.dtype) if _is_key(leaf) else array
