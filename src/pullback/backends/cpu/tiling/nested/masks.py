"""Find the conditions under which a block that a mask excludes adds nothing to any reduction.

In such a block, `where(mask, scores, fill)` is `fill`, so it and the values derived from it are
*uniform*: equal in every column. A uniform value is evaluated once per row, and a product or a sum
is skipped if that value is 0. So nothing is assumed about `fill`: a row that is masked entirely has
nonzero weights in a softmax, and its tile is computed in full.

A mask that is added to the scores leaves them different in each column. They are then *bounded*:
if the exponential of their upper bound is 0, it is a uniform value again.
"""

from collections.abc import Sequence

from pullback.backends.cpu import tuning
from pullback.backends.cpu.tiling.nested.bounds import list_bounded_operands
from pullback.backends.cpu.tiling.nested.regions import PairwiseRegion
from pullback.compiler.analysis.axis_mapping import get_reduction_op
from pullback.compiler.analysis.primitive_kinds import VIEW_PRIMITIVES
from pullback.core import dtypes
from pullback.core.graph import Atom, Literal, Node
from pullback.core.staging import Constant
from pullback.primitives.arithmetic import add, eq, mul
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import Select

_ABSORBING_VALUES = {"and": False, "or": True}
_IDEMPOTENT_OPS = "max", "min"
_UNDERFLOWING_OPS = "exp", "exp2", "logistic"


class MaskedBlock:
    """The values of a region in a block where all of `mask` equals `excluded_value`.

    If that is None, `mask` is a bias, and all of it is at most `tuning.MAX_MASKING_BIAS`.
    """

    def __init__(self, region: PairwiseRegion, mask: Atom, excluded_value: bool | None) -> None:
        self.region, self.mask, self.excluded_value = region, mask, excluded_value
        self.constants: dict[Atom, bool] = {} if excluded_value is None else {mask: excluded_value}
        """The values that are all true, or all false or zero."""
        self.chosen_operands: dict[Atom, int] = {}
        """The index of the operand that each select with a constant condition returns."""
        self.uniform: dict[Atom, frozenset[Atom]] = dict.fromkeys(self.constants, frozenset())
        """Each uniform value, with the values that must be zero for it to be so."""
        self.required_zeros: set[Atom] = set()
        """The uniform values that must be zero for the block to be skipped."""
        self.extrema: set[Node] = set()
        """The reductions to which the block contributes a uniform value."""
        self.bounded: dict[Atom, Sequence[int]] = {}
        """Each value with an upper bound, and the indices of the operands whose bounds give it."""
        self.biased: set[Atom] = {mask} if excluded_value is None else set()
        """The bounded values that the mask lowers."""
        self.vanishing: set[Node] = set()
        """The nodes of bounded values whose result is uniform if it is zero at the bound."""
        self.bounded_maxima: list[Node] = []
        """The reductions whose result must exceed the bound for the block to be skipped."""
        for node in region.phases:
            if (y := node.outputs[0]) in region.pairwise and y is not mask:
                self._propagate_uniformity(node)
                if y not in self.uniform:
                    self._propagate_bound(node)
        self.is_skippable = all(map(self._skip_reduction, region.reductions))
        self.biases = self._find_biases()
        """The cheap operands of bounded nodes, by node and index. Their maxima are computed."""

    @property
    def needs_bounds(self) -> bool:
        return bool(self._list_bounded_roots())

    def _get_conditions(self, node: Node, index: int) -> frozenset[Atom] | None:
        """Return the conditions for operand `index` of `node` to be uniform, or None."""
        if self.region.columns.get_input_axis(node, index) is None:
            return frozenset()
        return self.uniform.get(node.inputs[index])

    def _propagate_uniformity(self, node: Node) -> None:
        op, (y,) = node.primitive, node.outputs
        conditions = [self._get_conditions(node, index) for index in range(len(node.inputs))]
        constants = [self.constants.get(x) for x in node.inputs]
        if isinstance(op, Select) and constants[0] is not None:
            self.chosen_operands[y] = index = 1 if constants[0] else 2
            conditions = [conditions[0], conditions[index]]
        elif (absorbing := _ABSORBING_VALUES.get(op.name)) is not None and absorbing in constants:
            self.constants[y], conditions = absorbing, [conditions[constants.index(absorbing)]]
        elif y.aval.dtype == dtypes.bool_ and constants[:1] != [None]:
            if op.name == "not" or isinstance(op, VIEW_PRIMITIVES):
                self.constants[y] = constants[0] != (op.name == "not")
        elif None in conditions and (zeros := self._find_annihilating_operands(node)):
            self.constants[y] = False
            conditions = [self.uniform[x] | {x} for x in zeros]
        elif self._is_zero_below_bound(node):
            self.vanishing.add(node)
            conditions = [frozenset([y])]
        if None not in conditions:
            self.uniform[y] = frozenset().union(*filter(None, conditions))

    def _is_zero_below_bound(self, node: Node) -> bool:
        """Whether `node` is zero or false wherever its first operand is low enough."""
        if node.inputs[0] not in self.biased or node.inputs[0] is self.mask:
            return False
        if node.primitive is eq:  # The derivative of a maximum has this comparison.
            return self._get_conditions(node, 1) == frozenset()
        return node.primitive.name in _UNDERFLOWING_OPS

    def _propagate_bound(self, node: Node) -> None:
        region, (y,) = self.region, node.outputs
        if isinstance(node.primitive, Contract):
            is_float = dtypes.get_kind(y.aval.dtype) == "f"
            if is_float and not any(map(region.get_producer, node.inputs)):
                self.bounded[y] = ()
            return
        is_uniform = [self._get_conditions(node, i) == frozenset() for i in range(len(node.inputs))]
        indices = list_bounded_operands(node, is_uniform)
        if y in self.chosen_operands and indices is not None:
            indices = [index for index in indices if index == self.chosen_operands[y]]
        if not indices:
            return
        operands = [node.inputs[index] for index in indices]
        is_biased = not self.biased.isdisjoint(operands) or (
            node.primitive.name in ("add", "sub", "min")
            and any(x in self.uniform for x in node.inputs)
        )
        if (is_biased or y in region.expensive) and all(
            x in self.bounded or _is_cheap(region, x) for x in operands
        ):
            self.bounded[y] = indices
            self.biased.update([y] * is_biased)

    def _list_bounded_roots(self) -> list[Atom]:
        """Return the bounded values that decide whether the block is skipped."""
        nodes = [node for node in self.vanishing if node.outputs[0] in self.required_zeros]
        return [node.inputs[0] for node in (*nodes, *self.bounded_maxima)]

    def _find_biases(self) -> list[tuple[Node, int]]:
        needed, biases = set(self._list_bounded_roots()), []
        for node in reversed(self.region.phases):
            for index in self.bounded.get(node.outputs[0], ()) if node.outputs[0] in needed else ():
                needed.add(x := node.inputs[index])
                biases += [(node, index)] * (x not in self.bounded)
        return biases

    def _find_annihilating_operands(self, node: Node) -> list[Atom]:
        """Return uniform operands that make the result of `node` zero if they are zero."""
        if node.primitive is mul:
            return [x for x in node.inputs if x in self.uniform][:1]
        branches = [x for x in node.inputs[1:] if not (isinstance(x, Literal) and x.array == 0)]
        is_dropout = isinstance(node.primitive, Select) and all(x in self.uniform for x in branches)
        return branches if is_dropout else []

    def _skip_reduction(self, node: Node) -> bool:
        x = next((x for x in node.inputs if x in self.uniform), None)
        op = get_reduction_op(node.primitive)
        if x is None:
            self.bounded_maxima.append(node)
            # Only a result that is complete before the last phase can be checked.
            is_checkable = self.region.is_read_inside(node)
            return op == "max" and is_checkable and node.inputs[0] in self.biased - {self.mask}
        self.required_zeros |= self.uniform[x]
        if op == "add":
            self.required_zeros.add(x)
            return True
        self.extrema.add(node)
        return op in _IDEMPOTENT_OPS and self.region.rows.get_output_axis(node) is not None


def find_masked_block(region: PairwiseRegion) -> MaskedBlock | None:
    """Return the analysis of the first cheap mask of `region` that lets blocks be skipped."""
    operands = [
        (x, node)
        for node in region.phases
        for index, x in enumerate(node.inputs)
        if region.columns.get_input_axis(node, index) is not None and _is_cheap(region, x)
    ]
    masks: dict[tuple[Atom, bool | None], None] = dict.fromkeys(
        (x, value)
        for x, node in operands
        if x.aval.dtype == dtypes.bool_ != node.outputs[0].aval.dtype
        for value in (False, True)
    )
    masks |= dict.fromkeys(
        (x, None)
        for x, node in operands
        if node.primitive is add and node.outputs[0] in region.expensive and _may_be_mask(region, x)
    )
    blocks = (
        MaskedBlock(region, mask, value)
        for mask, value in masks
        if _has_one_orientation(region, mask)
    )
    return next((block for block in blocks if block.is_skippable), None)


def _is_cheap(region: PairwiseRegion, x: Atom) -> bool:
    """Whether `x` can be evaluated on every block before the first phase."""
    return x not in region.expensive and region.get_producer(x) not in region.dependents


def _may_be_mask(region: PairwiseRegion, bias: Atom) -> bool:
    """Whether `bias` is computed from a huge constant, or from a matrix that might hold one."""
    sources, worklist = {bias}, [bias]
    while worklist:
        x = worklist.pop()
        node = region.use_def.producers.get(x)
        if dtypes.get_kind(x.aval.dtype) != "f":
            continue
        if isinstance(x, Literal):
            if abs(float(x.array)) >= -tuning.MAX_MASKING_BIAS:
                return True
        elif not node or isinstance(node.primitive, Constant):
            if x.aval.ndim > 1:
                return True
        elif node.primitive.elementwise or isinstance(node.primitive, VIEW_PRIMITIVES):
            worklist += [y for y in node.inputs if y not in sources]
            sources.update(node.inputs)
    return False


def _has_one_orientation(region: PairwiseRegion, mask: Atom) -> bool:
    """Whether every node reads the same block of `mask`."""
    axes = {
        tuple(dimension.get_input_axis(node, index) for dimension in region.dimensions)
        for node in region.phases
        for index, x in enumerate(node.inputs)
        if x is mask
    }
    return len(axes) == 1
