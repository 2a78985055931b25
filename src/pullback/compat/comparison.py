"""`pullback compare`: runs a program on JAX and on pullback, and compares output and cost."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from importlib.util import find_spec
from itertools import zip_longest

from pullback.compat.importer import STARTUP_DIRECTORY
from pullback.core import operating_system

RUNNERS = {"jax": [], "pullback": ["-m", "pullback", "run"]}
"""The interpreter arguments that precede the program, for each engine."""
_DECIMAL = re.compile(r"-?\d+(?:\.(\d*)|(?=e[-+]\d))(?:e([-+]\d+))?")
_MAX_SHOWN_LINES = 10


@dataclass(frozen=True)
class RunResult:
    """The stdout, exit status and resource usage of one program run."""

    output: str
    status: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def run_on_engine(arguments: Sequence[str | os.PathLike[str]], engine: str) -> RunResult:
    """Run a program in a new process, on the CPU, with no code cached by earlier runs."""
    paths = [
        p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p != STARTUP_DIRECTORY
    ]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(paths)}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    with tempfile.TemporaryDirectory() as cache_directory, tempfile.TemporaryFile() as output:
        command, start = [sys.executable, *RUNNERS[engine], *arguments], time.perf_counter()
        env["PULLBACK_CACHE_DIR"] = cache_directory
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, env=env) as child:
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        return RunResult(
            output.read().decode(errors="replace"), os.waitstatus_to_exitcode(status), seconds,
            usage.ru_utime + usage.ru_stime,
            operating_system.get_peak_resident_bytes(usage),
        )  # fmt: skip


def do_outputs_match(actual: str, expected: str) -> bool:
    """Whether `actual` and `expected` are equal, ignoring rounding and whitespace.

    Words and integers must be equal. A decimal may have a relative error of 1e-3, since float32
    errors accumulate. With two or more decimal digits, it may also differ by one in the last digit,
    since the values may be on opposite sides of a rounding boundary.
    """
    pairs = zip(_DECIMAL.finditer(actual), _DECIMAL.finditer(expected))
    return _tokenize_without_decimals(actual) == _tokenize_without_decimals(expected) and all(
        _is_close(*pair) for pair in pairs
    )


def _tokenize_without_decimals(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+|\S", _DECIMAL.sub("#", text)))


def _is_close(actual: re.Match[str], expected: re.Match[str]) -> bool:
    decimal_digits = max(len(actual[1] or ""), len(expected[1] or ""))
    last_digit_tolerance = (
        float(f"1.5e{int(expected[2] or 0) - decimal_digits}") if decimal_digits > 1 else 0
    )
    x, y = float(actual[0]), float(expected[0])
    return x == y or abs(x - y) <= max(last_digit_tolerance, 1e-3 * abs(y))


def list_differences(actual: str, expected: str) -> list[tuple[str | None, str | None]]:
    """Return the pairs of lines that do not match. None marks a line missing from one output."""
    if do_outputs_match(actual, expected):
        return []
    actual_lines, expected_lines = actual.splitlines(), expected.splitlines()
    matcher = SequenceMatcher(
        None,
        list(map(_tokenize_without_decimals, actual_lines)),
        list(map(_tokenize_without_decimals, expected_lines)),
    )
    blocks = (
        zip_longest(actual_lines[a:b], expected_lines[c:d])
        for _, a, b, c, d in matcher.get_opcodes()
    )
    return [(x, y) for block in blocks for x, y in block if not do_outputs_match(x or "", y or "")]


def compare_engines(arguments: Sequence[str]) -> int:
    """Print the comparison. The result is an exit status: 0 if both runs succeed and agree."""
    has_jax = find_spec("jaxlib") is not None
    runs = {
        engine: run_on_engine(arguments, engine)
        for engine in (RUNNERS if has_jax else ["pullback"])
    }
    print(f"{'':10}{'elapsed':>10}{'processor':>12}{'peak memory':>14}")
    for engine, r in runs.items():
        status_text = f"  failed with status {r.status}" if r.status else ""
        columns = f"{r.seconds:8.2f} s{r.cpu_seconds:10.2f} s{r.peak_bytes / 1e6:11.0f} MB"
        print(f"{engine:10}{columns}{status_text}")
    if not has_jax:
        print("There is nothing to compare with: JAX is not installed.")
        return 1
    pullback_run, jax_run = runs["pullback"], runs["jax"]
    failed = bool(pullback_run.status or jax_run.status)
    if not failed:
        print(
            f"pullback is {jax_run.seconds / pullback_run.seconds:.1f}x as fast, from a cold start."
        )
    differing = list_differences(pullback_run.output, jax_run.output)
    if differing:
        print(f"Lines that differ by more than rounding: {len(differing)}.")
    else:
        print("The outputs agree." if pullback_run.output else "Neither printed anything.")
    for actual, expected in differing[:_MAX_SHOWN_LINES]:
        print(f"\n  jax       {expected or '(nothing)'}\n  pullback  {actual or '(nothing)'}")
    return int(failed or bool(differing))
