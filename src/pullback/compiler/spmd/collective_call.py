"""The primitive that collectives are lowered to."""

from pullback.core.frozen import frozen
from pullback.core.primitive import Primitive
from pullback.core.types import ArrayType
from pullback.runtime.mpi.collectives import Message


@frozen
class CollectiveCall(Primitive):
    """One MPI call. Its operand and its result are matrices with one row per chunk.

    It is effectful, so that no later pass removes or reorders it on any target or in any process.
    """

    message: Message
    result: ArrayType

    @property
    def name(self) -> str:
        return self.message.kind

    def parameters(self) -> dict[str, object]:
        return {"team": self.message.replica_groups}

    @property
    def effectful(self) -> bool:
        return True

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return self.result
