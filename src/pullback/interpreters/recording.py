"""Recording the graph of a function while it runs as usual.

Unlike staging, it makes no tracer that the function could leak, and does not run it again.
"""

from collections.abc import Sequence

from pullback.core.array import Array
from pullback.core.graph import Graph
from pullback.core.primitive import Primitive
from pullback.core.staging import FlatFunction, StagingTrace
from pullback.core.tracing import Trace, Tracer, tracing, use_trace


class RecordingTrace(Trace):
    """Delegates each primitive to its parent, and records it. Arrays are tracked by identity."""

    def __init__(self, inputs: Sequence[Array]) -> None:
        super().__init__(tracing.trace.description)
        self._staging = StagingTrace(self.description)
        # Each array is kept alive, so that its `id` is not reused.
        self._staged: dict[int, tuple[Array, Array]] = {
            id(x): (x, self._staging.new_input(x.aval)) for x in inputs
        }

    def _get_staged(self, x: Array) -> Array:
        return self._staged.get(id(x), (x, x))[1]

    def process(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        with use_trace(self.parent):
            results = self.parent.process(primitive, args)
        staged = self._staging.record(primitive, list(map(self._get_staged, args)))
        self._staged.update(zip(map(id, results), zip(results, staged)))
        return results

    def finish(self, results: Sequence[Array]) -> tuple[Graph, list[Array]]:
        """Return the graph of `results`, and the captured arrays that are its leading inputs."""
        return self._staging.finish(list(map(self._get_staged, results)))


class RecordedFunction:
    """`f`, which keeps the graph of its latest call."""

    graph: Graph
    captured: list[Array]

    def __init__(self, f: FlatFunction) -> None:
        self.f = f

    def __call__(self, *args: Array) -> Sequence[Array]:
        with RecordingTrace(args) as trace:
            results = self.f(*args)
            self.graph, self.captured = trace.finish(results)
        return results

    @property
    def can_replay(self) -> bool:
        """Whether `graph` may be applied again: it has no effect, and captures no dead tracer."""
        return not self.graph.effectful and not any(
            isinstance(x, Tracer) and x.owner.has_ended for x in self.captured
        )

    def replay(self, *args: Array) -> Sequence[Array]:
        return self.graph(*self.captured, *args)
