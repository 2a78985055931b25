"""`vmap`, and its error messages for axes that do not match the arguments."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pullback.core import tree
from pullback.core.array import get_aval, is_array_like
from pullback.core.errors import append_error_note, has_transform_note, make_error
from pullback.core.primitive import Axis, Dim
from pullback.core.tree import PyTree
from pullback.core.types import as_integer
from pullback.interpreters.batching import BatchTrace
from pullback.primitives.shapes import move_axis, move_batch_to_front
from pullback.transforms import vmappable
from pullback.transforms.arguments import (
    Function,
    as_arrays,
    broadcast_to_leaves,
    check_leaks_if_enabled,
    check_result_values,
    describe_transform,
    list_named_arguments,
    list_named_leaves,
    suggest_stacking,
    wraps_function,
)
from pullback.transforms.refs import Indexable, Ref, get_base
from pullback.transforms.variables import store_assigned_copies


def vmap(
    fun: Function, in_axes: Any = 0, out_axes: Any = 0, axis_name: Hashable = None,
    axis_size: int | None = None, spmd_axis_name: Hashable = None,
) -> Function:  # fmt: skip
    """Vectorize `fun` over a batch, as if it were called per example and the results stacked.

    `in_axes` says which axis of each argument holds the examples, or None if they share it. It is
    one axis for all, or a pytree that the tuple of arguments extends. Keyword arguments are mapped
    over axis 0. `out_axes` says the same of the results.

    >>> vmap(lambda row, scale: row.sum() * scale, (0, None))(pnp.ones((2, 3)), 2.0).tolist()
    [6.0, 6.0]
    """
    description, make_axis = describe_transform("vmap", fun), lambda size: Axis(size, axis_name)
    return vectorize_function(fun, in_axes, out_axes, axis_size, description, make_axis)


def vectorize_function(
    fun: Function, in_axes: Any, out_axes: Any, axis_size: int | None, description: str,
    make_axis: Callable[[int], Axis],
) -> Function:  # fmt: skip
    """Implement `vmap`, over the axis that `make_axis` returns for the batch size."""
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    if isinstance(in_axes, dict):
        message = f"{description} needs a tuple of arguments' axes as in_axes, but got {in_axes}."
        raise make_error(TypeError, message, fix=f"Write in_axes=({in_axes},).")
    for name, axes in ("in_axes", in_axes), ("out_axes", out_axes):
        if not all(map(vmappable.is_axis_spec, tree.leaves(axes))):
            raise make_error(
                TypeError, f"{description} needs integers and None in {name}, but got {axes}."
            )

    if axis_size is not None and (axis_size := as_integer(axis_size)) < 0:
        raise make_error(
            ValueError, f"{description} needs an axis_size of 0 or more, but got {axis_size}."
        )

    @wraps_function(fun)
    def call_batched(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = vmappable.box_registered_nodes((args, kwargs))
        call = _MappedArguments(fun, args, kwargs, in_axes, description)
        axis = make_axis(call.get_axis_size(axis_size))
        with BatchTrace(description, axis) as trace:
            example_args, example_kwargs = example = call.make_example(trace)
            try:
                result = fun(*example_args, **example_kwargs)
            except Exception as exception:
                is_in_details = has_transform_note(exception, description)
                is_about_names = isinstance(exception, AttributeError | NameError | ImportError)
                if not (is_in_details or is_about_names) and (note := call.describe_mapped_axes()):
                    append_error_note(exception, note)
                raise
            if trace.assigned_variables:
                store_assigned_copies(trace, (args, kwargs), example, kept=result)
            check_leaks_if_enabled(fun)
            result = vmappable.box_registered_nodes(result)
            outs, out_tree = tree.flatten(result)
            out_dims = broadcast_to_leaves(out_axes, out_tree, description, "out_axes")
            values, dims = trace.split(vmappable.stack_boxed_results(trace, outs, out_dims))
        call.store_refs(trace)
        outputs = _move_output_axes(trace, values, dims, out_dims, result, description)
        result = out_tree.unflatten(outputs)
        _check_node_axes(vmappable.box_registered_nodes(result), out_dims)
        return check_result_values(result, description)

    return call_batched


def _restricts_axes(node: object) -> bool:
    return hasattr(type(node), "_check_mapped_axis")


def _check_node_axes(pytree: PyTree, dims: Sequence[Dim]) -> None:
    """Let each node that restricts its mapped axes, such as a sparse array, validate `dims`."""
    if not any(dims):
        return
    remaining = iter(dims)
    for node in tree.flatten(pytree, _restricts_axes)[0]:
        if not _restricts_axes(node):
            next(remaining)
            continue
        for _, dim in zip(tree.leaves(node), remaining):
            if dim is not None:
                node._check_mapped_axis(dim)


def _move_output_axes(
    trace: BatchTrace, values: Sequence[Any], dims: Sequence[Dim], out_dims: Sequence[Dim],
    result: PyTree, description: str,
) -> list[Any]:  # fmt: skip
    """Move the batch axis of each of `values` from `dims` to `out_dims`."""
    named_result, outputs, axis = [("result", result)], [], trace.axis
    for i, (y, dim, out_dim) in enumerate(zip(values, dims, out_dims)):
        if type(y) is vmappable.Boxed:
            y = y.value
        elif out_dim is not None:
            y = move_batch_to_front(axis, as_arrays([y], description, lambda: named_result)[0], dim)
            if not -y.ndim <= out_dim < y.ndim:
                name = list_named_leaves(named_result)[i][0]
                raise make_error(
                    ValueError, f"{description} cannot put axis {out_dim} in `{name}`, {y.aval}."
                )
            y = move_axis(y, 0, out_dim % y.ndim)
        elif dim is not None:
            name = list_named_leaves(named_result)[i][0]
            raise make_error(
                ValueError, f"{description} has out_axes None for `{name}`, which is mapped."
            )
        outputs.append(y)
    return outputs


class _MappedArguments:
    """The flattened arguments of one `vmap` call, and the mapped axis of each."""

    def __init__(
        self,
        fun: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        in_axes: Any,
        description: str,
    ) -> None:
        self.description, self.args, self.in_axes = description, args, in_axes
        self.list_named_arguments = functools.partial(list_named_arguments, fun, args, kwargs)
        if isinstance(in_axes, tuple) and len(in_axes) != len(args):
            keywords = ", ".join(f"`{name}`" for name in kwargs)
            fix = f"in_axes skips keyword arguments: pass {keywords} by position."
            message = (
                f"{description} has {len(in_axes)} in_axes for {len(args)} positional arguments."
            )
            if not kwargs:
                is_nested = len(args) == 1 and isinstance(args[0], tuple | list)
                fix = "Give one for each argument."
                fix += f" For the items of one, write in_axes=({in_axes},)." * is_nested
            raise make_error(ValueError, message, fix=fix)
        self.leaves, self.tree = tree.flatten((args, kwargs))
        fix = ""
        if type(in_axes) is not int and not isinstance(in_axes, tuple):
            entries = f"({in_axes},)" if len(args) == 1 else f"({in_axes}, ...)"
            fix = f"in_axes is a tuple with an entry for each argument: write in_axes={entries}."
        self.dims: list[Dim] = broadcast_to_leaves(
            in_axes, self.tree.children()[0], description, "in_axes", fix
        )
        self.dims += [0] * (len(self.leaves) - len(self.dims))
        self.mapped_refs: dict[int, Indexable] = {}
        """The mapped refs, by the index of their value in `leaves`."""
        self.example_refs: dict[int, Ref] = {}
        for i, (leaf, dim) in enumerate(zip(self.leaves, self.dims)):
            if type(leaf) is vmappable.Boxed:
                self.leaves[i], self.dims[i] = vmappable.Boxed(leaf.value, dim), None
            elif dim is not None:
                if isinstance(leaf, Indexable):
                    if sum(get_base(x) is get_base(leaf) for x in tree.leaves((args, kwargs))) > 1:
                        message = f"{description} got a mapped ref more than once."
                        raise make_error(ValueError, message, fix="Pass each ref only once.")
                    self.mapped_refs[i], leaf = leaf, leaf.value
                fix = "If every example shares it, give it None in in_axes."
                (x,) = self.leaves[i : i + 1] = as_arrays(
                    [leaf], description, self.list_named_arguments, fix
                )
                if not -x.ndim <= dim < x.ndim:
                    name = list_named_leaves(self.list_named_arguments())[i][0]
                    message = f"{description} cannot map axis {dim} of `{name}`, which is {x.aval}."
                    if x.ndim:
                        fix = f"Its axes are 0 to {x.ndim - 1}. {fix}"
                    raise make_error(ValueError, message, fix=self._suggest_stacking(i) or fix)
                self.dims[i] = dim % x.ndim
        _check_node_axes((args, kwargs), self.dims)

    def _suggest_stacking(self, leaf_index: int) -> str:
        """Return `suggest_stacking` of the argument that contains the leaf at `leaf_index`."""
        owners = [pair for pair in self.list_named_arguments() for _ in tree.leaves(pair[1])]
        return suggest_stacking(*owners[leaf_index])

    def make_example(self, trace: BatchTrace) -> Any:
        """Return the `(args, kwargs)` of one example."""
        leaves: list[Any] = [
            vmappable.convert_to_element(trace, x.value, x.spec)
            if type(x) is vmappable.Boxed
            else trace.join(x, dim)
            for x, dim in zip(self.leaves, self.dims)
        ]
        for i in self.mapped_refs:
            leaves[i] = self.example_refs[i] = Ref(leaves[i], is_argument=True)
        return self.tree.unflatten(leaves)

    def store_refs(self, trace: BatchTrace) -> None:
        """Assign each mapped ref the final values of its examples, if they were written."""
        for i, ref in self.mapped_refs.items():
            (value,), (dim,) = trace.split([self.example_refs[i].get_local_value()])
            if value is self.leaves[i]:
                continue
            if isinstance(ref, Ref) and ref.value is not self.leaves[i]:
                message = f"{self.description} writes a mapped ref through its closure too."
                raise make_error(ValueError, message, fix="Write only the argument.")
            ref.assign(move_axis(move_batch_to_front(trace.axis, value, dim), 0, self.dims[i] or 0))

    def describe_mapped_axes(self) -> str:
        """Return an exception note that lists the mapped axes, which the function does not see."""
        axes = [
            f"axis {dim} of `{name}` {x.aval}"
            for (name, _), x, dim in zip(
                list_named_leaves(self.list_named_arguments()), self.leaves, self.dims
            )
            if dim is not None
        ]
        listing = ", ".join(axes[:3]) + f", and {len(axes) - 3} more" * (len(axes) > 3)
        return listing and f"Shapes are one example's: {self.description} hides {listing}."

    def get_axis_size(self, axis_size: int | None) -> int:
        """Return the batch size. Raise if the mapped axes and `axis_size` disagree."""
        sizes = [x.shape[dim] for x, dim in zip(self.leaves, self.dims) if dim is not None]
        sizes += [
            n for x in self.leaves if type(x) is vmappable.Boxed for n in x.infer_axis_sizes()
        ]
        distinct_sizes = list(dict.fromkeys(sizes if axis_size is None else [axis_size, *sizes]))
        if not distinct_sizes:
            raise make_error(
                ValueError, f"{self.description} has nothing to map.", fix="Pass axis_size."
            )
        if len(distinct_sizes) == 1:
            return distinct_sizes[0]
        details = [
            (f"`{name}`", get_aval(x) if is_array_like(x) else type(x).__name__,
             "shared" if dim is None else f"mapped over axis {dim}, of size {x.shape[dim]}")
            for (name, _), x,
            dim in zip(list_named_leaves(self.list_named_arguments()), self.leaves, self.dims)
        ]  # fmt: skip
        listing = f"{', '.join(map(str, distinct_sizes[:-1]))} and {distinct_sizes[-1]}"
        message = f"{self.description} needs mapped axes of one size, but got {listing}."
        raise make_error(ValueError, message, *details, fix=self._suggest_in_axes(axis_size))

    def _suggest_in_axes(self, axis_size: int | None) -> str:
        """Suggest `in_axes` that leave unmapped the arguments whose size is not the most common."""
        pairs = iter(zip(self.leaves, self.dims))
        sizes: list[set[int]] = []
        for _, value in self.list_named_arguments():
            argument_pairs = [next(pairs) for _ in tree.leaves(value)]
            sizes.append(
                {x.shape[dim] for x, dim in argument_pairs if dim is not None and is_array_like(x)}
            )
        size_counts = Counter(
            size for arg_sizes in sizes if len(arg_sizes) == 1 for size in arg_sizes
        )
        if axis_size is None and not size_counts:
            fix = "Within one argument, give in_axes a pytree with None for the shared leaves."
            return f"{fix}\n{self._suggest_stacking(0)}".strip()
        size = axis_size if axis_size is not None else size_counts.most_common(1)[0][0]
        axes: Sequence[Any] = (
            self.in_axes if isinstance(self.in_axes, tuple) else [self.in_axes] * len(self.args)
        )
        unmapped_names = [
            f"`{name}`"
            for (name, _), arg_sizes in zip(self.list_named_arguments(), sizes)
            if arg_sizes - {size}
        ]
        suggested_axes = tuple(
            axis if arg_sizes == {size} else None for axis, arg_sizes in zip(axes, sizes)
        )
        return (
            f"If all {size} examples share {' and '.join(unmapped_names)}, write "
            f"in_axes={suggested_axes}."
        )
