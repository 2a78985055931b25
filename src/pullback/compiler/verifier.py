"""Verifiers for the graph IR and the stage IR. LLVM always verifies the loop IR.

They run after every pass if PULLBACK_VERIFY is set, as it is in the tests.
"""

from pullback.compiler.stages import ir
from pullback.core import settings
from pullback.core.graph import Atom, Graph, Literal
from pullback.expr.nodes import IterVar

ENABLED = settings.VERIFY


def verify_graph(checked: Graph) -> Graph:
    """Assert that `checked` is in SSA form and that its types agree with `abstract_eval`."""
    defined: set[Atom] = set(checked.inputs)
    for node in checked.nodes if ENABLED else ():
        op = node.primitive
        assert all(isinstance(x, Literal) or x in defined for x in node.inputs), (
            f"{op} has an undefined operand"
        )
        assert defined.isdisjoint(node.outputs), f"{op} assigns a variable again"
        types = op.wrap_results(op.abstract_eval(*node.in_types))
        assert all(y.aval.matches(t) for y, t in zip(node.outputs, types, strict=True)), op
        defined.update(node.outputs)
    return checked


def verify_stages(program: ir.Program) -> ir.Program:
    """Assert that accesses match their buffers' ranks and dtypes, and stores are in bounds."""
    read_only = set(program.arguments).difference(program.donors.values())
    for stage in ir.walk_stages(program.block) if ENABLED else ():
        assert not {x.base for x in stage.writes} & read_only, (
            "a stage writes an argument that is not donated"
        )
        for load in stage.loads if isinstance(stage, ir.Kernel) else ():
            assert (len(load.indices), load.dtype) == (len(load.array.shape), load.array.dtype), (
                load
            )
        if isinstance(stage, ir.LoopKernel):
            free_vars = set[IterVar]().union(*[root.free_vars for root in stage.list_root_exprs()])
            assert free_vars <= set(stage.iter_vars), f"{free_vars} are not all bound by the kernel"
            for store in stage.stores:
                offset = store.offset
                assert store.value.dtype == store.buffer.dtype, store
                assert offset.low >= 0 and offset.high < store.buffer.span, store
    return program
