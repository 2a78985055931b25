"""Locking that survives `fork`, which copies locks but not the threads that would release them."""

import os
import threading


def _make_fork_safe_lock() -> threading.RLock:
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


# `fork` acquires these from last to first, which is the lock order for all threads.
intern_lock = _make_fork_safe_lock()
"""Held while a value is interned, or for another short update of a process-wide table."""
llvm_lock = _make_fork_safe_lock()
"""Held while LLVM is in use, so that a forked child never inherits inconsistent state."""
compile_lock = _make_fork_safe_lock()
"""Held while the compiler runs, for the same reason."""
