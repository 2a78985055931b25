"""The stage IR, the compiler's second IR: buffers, and the kernels that write them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field, replace
from typing import Any, ClassVar, NamedTuple, Self

from pullback.compiler.tiles import TileSpec
from pullback.core import dtypes
from pullback.core.array import Values
from pullback.core.dtypes import DType
from pullback.core.frozen import frozen, record
from pullback.core.primitive import Primitive
from pullback.core.source_info import Source
from pullback.core.types import ArrayType, Shape, format_shape
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Apply, Expr, Indices, IterVar, Load, walk
from pullback.primitives.contraction import Contract
from pullback.primitives.linalg.lapack import Lapack, VectorizedLapack
from pullback.runtime.callback import Callback

_buffer_ids = itertools.count()


class Buffer:
    """Memory for one array. `strides` are in elements. Buffers compare by identity."""

    def __init__(self, shape: Shape, dtype: DType, strides: Sequence[int] | None = None) -> None:
        self.shape, self.dtype = shape, dtype
        self.strides = index_ops.compute_strides(shape) if strides is None else tuple(strides)
        self.id = next(_buffer_ids)
        self.alias_of: Buffer | None = None
        """The buffer whose storage this one aliases, or None."""

    @staticmethod
    def from_aval(aval: ArrayType) -> "Buffer":
        """Return a row-major buffer for `aval`. A complex dtype adds a trailing axis of size 2."""
        if dtypes.is_pair(dtype := dtypes.get_storage_dtype(aval.dtype)):
            return Buffer((*aval.shape, 2), dtypes.to_real(dtype))
        return Buffer(aval.shape, dtype)

    @property
    def base(self) -> "Buffer":
        buffer = self
        while buffer.alias_of is not None:
            buffer = buffer.alias_of
        return buffer

    @functools.cached_property
    def span(self) -> int:
        """The number of elements from the first to the last."""
        return (
            0 if 0 in self.shape else 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides))
        )

    @functools.cached_property
    def nbytes(self) -> int:
        return self.span * self.dtype.itemsize

    @functools.cached_property
    def flat(self) -> "Buffer":
        """A one-dimensional alias of this buffer."""
        row = Buffer((self.span,), self.dtype)
        row.alias_of = self
        return row

    def __getitem__(self, indices: Indices) -> Expr:
        return Load.make(self, indices, self.dtype)

    def __repr__(self) -> str:
        return f"b{self.id}"

    def describe(self) -> str:
        return f"{self}: {dtypes.get_short_name(self.dtype)}{format_shape(self.shape)}"


def has_same_layout(a: Buffer, b: Buffer) -> bool:
    return (a.shape, a.dtype, a.strides) == (b.shape, b.dtype, b.strides)


class ConstantBuffer(Buffer):
    """Memory that holds `values` for as long as the program is loaded."""

    def __init__(self, like: Buffer, values: Values) -> None:
        super().__init__(like.shape, like.dtype)
        self.values = values


@frozen
class Store:
    """`buffer[indices] = value`, if `condition`."""

    buffer: Buffer
    indices: Indices
    value: Expr
    condition: Expr = scalar_ops.TRUE

    @property
    def offset(self) -> AffineExpr:
        """The offset of the destination in `buffer`, in elements."""
        return index_ops.dot(self.indices, self.buffer.strides)

    def __repr__(self) -> str:
        guard = "" if self.condition is scalar_ops.TRUE else f" if {self.condition}"
        return f"{self.buffer[self.indices]} = {self.value}{guard}"


ExprMapper = Callable[[Sequence[Expr]], Sequence[Expr]]


def list_store_exprs(stores: Iterable[Store]) -> list[Expr]:
    return [expr for store in stores for expr in (store.value, store.condition, *store.indices)]


def map_store_exprs(stores: Sequence[Store], f: ExprMapper) -> tuple[Store, ...]:
    """Return `stores` with their expressions rewritten by a single call of `f`."""
    exprs: tuple[Any, ...] = tuple(f(list_store_exprs(stores)))
    new_stores, stop = [], 0
    for store in stores:
        start, stop = stop, stop + 2 + len(store.indices)
        new_stores.append(Store(store.buffer, exprs[start + 2 : stop], *exprs[start : start + 2]))
    return tuple(new_stores)


def find_loads(roots: Iterable[Expr]) -> list[Load]:
    return [expr for expr in walk(roots) if isinstance(expr, Load)]


class Stage:
    """One statement of a program: a kernel, an external call or a control-flow construct."""

    @property
    def reads(self) -> Sequence[Buffer]:
        raise NotImplementedError

    @property
    def writes(self) -> Sequence[Buffer]:
        raise NotImplementedError

    def get_blocks(self) -> Sequence["Block"]:
        return ()


Block = list[Stage]


@frozen
class Kernel(Stage):
    """A stage that is compiled to a separate function. Equal kernels share that function."""

    stores: tuple[Store, ...]
    sources: frozenset[Source] = field(default=frozenset(), compare=False, repr=False, kw_only=True)
    """The source locations in user code that it was lowered from."""
    execution_count: int = field(default=1, compare=False, repr=False, kw_only=True)
    """The estimated executions per call of the program, which weights the cost model."""
    is_cold: bool = field(default=False, compare=False, repr=False, kw_only=True)
    """Whether it takes so little of the run time that its compile time matters more."""
    is_negligible: bool = field(default=False, compare=False, repr=False, kw_only=True)
    """Whether it is so cold that it may run several times slower."""

    def list_root_exprs(self) -> list[Expr]:
        return list_store_exprs(self.stores)

    def map_exprs(self, f: ExprMapper) -> Self:
        return replace(self, stores=map_store_exprs(self.stores, f))

    @functools.cached_property
    def loads(self) -> list[Load]:
        return find_loads(self.list_root_exprs())

    @functools.cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.array for load in self.loads))

    @functools.cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    def replace_buffers(self, replacements: dict[Buffer, Buffer]) -> Self:
        """Return this kernel with every buffer replaced."""
        new: dict[Expr, Expr] = {}
        for expr in walk(self.list_root_exprs()):
            if type(expr) is Load:
                indices: Any = tuple(map(new.get, expr.indices, expr.indices))
                new[expr] = replacements[expr.array][indices]
            elif not new.keys().isdisjoint(expr.operands):
                operands = list(map(new.get, expr.operands, expr.operands))
                new[expr] = scalar_ops.replace_operands(expr, operands)
        kernel = self.map_exprs(lambda roots: list(map(new.get, roots, roots)))
        stores = [
            Store(replacements[s.buffer], s.indices, s.value, s.condition) for s in kernel.stores
        ]
        return replace(kernel, stores=tuple(stores))


@frozen
class LoopKernel(Kernel):
    """A loop nest that executes `stores` at every point of `iter_vars`."""

    iter_vars: tuple[IterVar, ...]
    serial_axes: frozenset[IterVar] = frozenset()
    """The axes along which two iterations may update one element, and so must run in order."""

    @property
    def conflicting_axes(self) -> frozenset[IterVar]:
        """The `serial_axes` that do not index the store directly, which would rule out a
        conflict.
        """
        return frozenset(c for c in self.serial_axes if c.index not in self.stores[0].indices)

    def get_copy_source(self) -> Buffer | None:
        """Return the source buffer if this kernel is a plain copy, or else None."""
        first, indices = self.stores[0], index_ops.make_indices(self.iter_vars)
        extents = tuple(iter_var.extent for iter_var in self.iter_vars)
        if not isinstance(first.value, Load):
            return None
        destination, source = first.buffer, first.value.array
        is_complex = destination.shape == (*extents, 2)
        store_indices = (
            [(*indices, index_ops.make_constant_index(part)) for part in (0, 1)]
            if is_complex
            else [indices]
        )
        if has_same_layout(source, destination) and (is_complex or destination.shape == extents):
            return (
                source
                if self.stores == tuple(Store(destination, x, source[x]) for x in store_indices)
                else None
            )
        return None


def make_copy_kernel(source: Buffer, destination: Buffer) -> LoopKernel:
    iter_vars = index_ops.make_iter_vars(destination.shape)
    indices = index_ops.make_indices(iter_vars)
    return LoopKernel((Store(destination, indices, source[indices]),), iter_vars)


def materialize_expr(
    value: Expr, output_vars: Sequence[IterVar], buffer: Buffer | None = None
) -> tuple[LoopKernel, Expr]:
    """Return a kernel that stores `value` in a buffer indexed by `output_vars`, and its load."""
    buffer, indices = (
        buffer or Buffer(tuple(c.extent for c in output_vars), value.dtype),
        index_ops.make_indices(output_vars),
    )
    return LoopKernel((Store(buffer, indices, value),), tuple(output_vars)), buffer[indices]


def split_reduction(
    op: str, partial: Expr, split_var: IterVar, output_vars: Sequence[IterVar]
) -> tuple[Store, Expr]:
    """Split a reduction into `split_var.extent` partial results.

    Return the store of `partial` into a new buffer indexed by `(split_var, *output_vars)`, and the
    expression that reduces the first axis of that buffer with `op`.
    """
    (store,), indices = (
        materialize_expr(partial, [split_var, *output_vars])[0].stores,
        index_ops.make_indices(output_vars),
    )
    (reduction_var,) = index_ops.make_inner_vars([split_var.extent], indices)
    return store, scalar_ops.make_reduction(
        op, [reduction_var], store.buffer[(reduction_var.index, *indices)]
    )


def make_accumulator(dtype: DType) -> Expr:
    """Return the placeholder for the accumulator in the stores of a contraction or prefix scan."""
    return Apply.make("total", (), dtype)


def substitute_accumulator(stores: Sequence[Store], value: Expr) -> tuple[Store, ...]:
    placeholder = make_accumulator(value.dtype)
    return map_store_exprs(
        stores, lambda roots: scalar_ops.rewrite(roots, lambda x: value if x is placeholder else x)
    )


@frozen
class PrefixScan(Kernel):
    """Stores the inclusive scan by `op` of each store's value along `scan_axis`."""

    iter_vars: tuple[IterVar, ...]
    op: str
    scan_axis: IterVar


@frozen
class TopKKernel(Kernel):
    """Stores the indices along `sort_axis` of the `count` smallest of each store's values."""

    iter_vars: tuple[IterVar, ...]
    count: int
    sort_axis: IterVar


@frozen
class SparseMatvecKernel(Kernel):
    """For each row, stores the sum over its entries of the product of `factors`."""

    iter_vars: tuple[IterVar, IterVar, IterVar]
    """The row, the entry, and the column, which takes the value of `column` if that is in range."""
    factors: tuple[Expr, ...]
    column: Expr
    rows: tuple[Expr, ...]
    """The entry's row index, or for compressed rows, the row's start and stop entries."""

    def list_root_exprs(self) -> list[Expr]:
        return [self.column, *self.factors, *self.rows]

    def map_exprs(self, f: ExprMapper) -> Self:
        column, data, x, *rows = f(self.list_root_exprs())
        return replace(self, factors=(data, x), column=column, rows=tuple(rows))


@frozen
class ProductKernel(Kernel):
    """A kernel that multiplies two `operands`, each in the iteration variables of its shape."""

    operands: tuple[Expr, Expr]
    supports_in_place_epilogue: ClassVar[bool] = False
    """Whether its stores may overwrite what they read, because each of them runs only once."""

    def list_root_exprs(self) -> list[Expr]:
        return [*self.operands, *super().list_root_exprs()]

    def map_exprs(self, f: ExprMapper) -> Self:
        return replace(super().map_exprs(f), operands=tuple(f(self.operands)))  # type: ignore[arg-type]


@frozen
class Contraction(ProductKernel):
    """A contraction. Its stores use the iteration variables of the result's shape."""

    contract: Contract


@record
class HostCall(Stage):
    callback: Callback = field(repr=False)
    inputs: list[Buffer]
    outputs: list[Buffer]
    primitive: Primitive
    source: Source | None

    @property
    def reads(self) -> Sequence[Buffer]:
        return self.inputs

    @property
    def writes(self) -> Sequence[Buffer]:
        return self.outputs


@record
class LapackCall(Stage):
    """A batched LAPACK call. `buffers` are in the order of the primitive's slots."""

    primitive: Lapack | VectorizedLapack
    buffers: list[Buffer]
    source: Source | None

    @property
    def reads(self) -> Sequence[Buffer]:
        return [*self.buffers[: self.primitive.updated_count], *self.buffers[len(self.writes) :]]

    @property
    def writes(self) -> Sequence[Buffer]:
        return self.buffers[: len(self.primitive.results)]


class NestedStage(Stage):
    """A stage that contains blocks. Its reads and writes include those of the blocks."""

    def get_direct_reads(self) -> Sequence[Buffer]:
        """Return the buffers that this stage reads outside its blocks."""
        raise NotImplementedError

    def get_block_outputs(self) -> Sequence[Sequence[Buffer]]:
        """Return the live-out buffers of each block."""
        raise NotImplementedError

    @property
    def reads(self) -> list[Buffer]:
        inner = (buffer for block in self.get_blocks() for stage in block for buffer in stage.reads)
        return list(dict.fromkeys([*self.get_direct_reads(), *inner]))

    @property
    def writes(self) -> list[Buffer]:
        return list(
            dict.fromkeys(x for block in self.get_blocks() for stage in block for x in stage.writes)
        )


@record
class Loop(NestedStage):
    """Runs `condition`, which sets `flag`, and then `body`, until the flag is false."""

    condition: Block
    flag: Buffer
    body: Block
    carried: list[tuple[Buffer, Buffer]]
    """Pairs (current, next). After `body`, `current` must receive the contents of
    `next`.
    """
    trip_count: int | None
    is_batch_masked: bool
    """This field and `trip_count` are copied from `While`."""

    @property
    def unaliased_carries(self) -> list[tuple[Buffer, Buffer]]:
        """The base buffers of each carried pair that is not updated in place."""
        pairs = [(x.base, y.base) for x, y in self.carried if x.nbytes]
        return [(x, y) for x, y in pairs if x is not y]

    def get_blocks(self) -> Sequence[Block]:
        return self.condition, self.body

    def get_direct_reads(self) -> Sequence[Buffer]:
        return [self.flag, *itertools.chain(*self.carried)]

    def get_block_outputs(self) -> Sequence[Sequence[Buffer]]:
        return [self.flag], [next_value for _, next_value in self.carried]

    @property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys([*(current for current, _ in self.carried), *super().writes]))


@record
class Branch(NestedStage):
    """Runs the block that the scalar `index` selects. `index` is clamped to the valid range."""

    index: Buffer
    branches: list[Block]
    results: Sequence[Buffer] = ()
    is_guard: bool = False
    """Whether its second branch is a fallback that rarely runs."""

    def get_blocks(self) -> Sequence[Block]:
        return self.branches

    def get_direct_reads(self) -> Sequence[Buffer]:
        return [self.index]

    def get_block_outputs(self) -> Sequence[Sequence[Buffer]]:
        return [self.results] * len(self.branches)


class TileView(NamedTuple):
    """`tile` is the current tile of `array`, or all of it if `tile_spec` is None."""

    tile: Buffer
    array: Buffer
    tile_spec: TileSpec | None


@record
class Tiling(NestedStage):
    """Runs `body` for each of `tile_count` tiles, as thread-pool tasks if `parallel`."""

    body: Block
    tile_count: int
    parallel: bool
    inputs: list[TileView]
    outputs: list[TileView]
    last_tile_copies: dict[Buffer, Buffer] = field(default_factory=dict)
    """For a tile buffer that is updated in place, the memory that the last tile uses instead."""

    def get_blocks(self) -> Sequence[Block]:
        return [self.body]

    def get_direct_reads(self) -> Sequence[Buffer]:
        return [*(view.array for view in self.inputs), *self.last_tile_copies.values()]

    def get_block_outputs(self) -> Sequence[Sequence[Buffer]]:
        return [[view.tile for view in self.outputs]]

    @property
    def reads(self) -> list[Buffer]:
        return list(self.get_direct_reads())

    @property
    def writes(self) -> list[Buffer]:
        return [view.array for view in self.outputs]


@record
class Program:
    arguments: list[Buffer]
    results: list[Buffer]
    """A result may be an argument."""
    block: Block
    donated_inputs: Sequence[int] = ()
    donors: dict[Buffer, Buffer] = field(default_factory=dict)
    """The donated argument that each result may alias. No other argument is written."""

    @property
    def callbacks(self) -> list[Callback]:
        return [x.callback for x in walk_stages(self.block) if isinstance(x, HostCall)]

    def __repr__(self) -> str:
        head = f"program({', '.join(x.describe() for x in self.arguments)}):"
        return "\n".join(
            [
                head,
                *_format_block(self.block, "  "),
                f"  return {', '.join(map(repr, self.results))}",
            ]
        )


def walk_stages(block: Block, include_parallel: bool = True) -> Iterator[Stage]:
    """Yield the stages of `block` recursively. Enter parallel tilings only if
    `include_parallel`.
    """
    for stage in block:
        yield stage
        if include_parallel or not (isinstance(stage, Tiling) and stage.parallel):
            for inner in stage.get_blocks():
                yield from walk_stages(inner, include_parallel)


def _format_block(block: Block, indent: str) -> Iterator[str]:
    for stage in block:
        if isinstance(stage, NestedStage):
            yield f"{indent}{type(stage).__name__} on {stage.get_direct_reads()}:"
            for index, inner in enumerate(stage.get_blocks()):
                yield f"{indent}  block {index}:"
                yield from _format_block(inner, indent + "    ")
        elif isinstance(stage, LoopKernel):
            yield (
                f"{indent}for {', '.join(f'{c} < {c.extent}' for c in stage.iter_vars) or 'once'}:"
            )
            yield from (f"{indent}  {store}" for store in stage.stores)
        else:
            yield f"{indent}{stage}"
