"""The scheduler's view of this process's threads, from Linux's /proc."""

import os
import time
from pathlib import Path


def list_thread_ids():
    return {int(name) for name in os.listdir("/proc/self/task")}


def read_status(thread_id):
    lines = Path(f"/proc/self/task/{thread_id}/status").read_text().splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def wait_until_asleep(thread_ids, timeout=60):
    """Wait until no thread runs between two polls, and return their context switch counts."""
    deadline, previous_counts = time.monotonic() + timeout, None
    while True:
        statuses = [read_status(thread_id) for thread_id in sorted(thread_ids)]
        counts = [(s["voluntary_ctxt_switches"], s["nonvoluntary_ctxt_switches"]) for s in statuses]
        if counts == previous_counts and all(s["State"].startswith("S") for s in statuses):
            return counts
        assert time.monotonic() < deadline, "A thread is still running."
        previous_counts = counts
        time.sleep(0.1)
