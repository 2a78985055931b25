"""The peak memory of the current process."""

import re
from pathlib import Path


def read_peak_bytes():
    """Return the peak resident size. Unlike `ru_maxrss`, it excludes the parent's before `exec`."""
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10
