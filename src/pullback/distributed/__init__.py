"""Programs that run in several processes, over MPI. docs/distributed.md is the guide."""

from pullback.distributed.startup import initialize, is_initialized, shutdown

__all__ = ["initialize", "is_initialized", "shutdown"]
