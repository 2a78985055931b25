"""Run part of a test in a new interpreter, where it may fork, receive signals or hang."""

import inspect
import os
import signal
import subprocess
import sys
import textwrap

_PRELUDE = f"""
import os, signal, sys, threading, time
sys.path.append({os.path.dirname(os.path.abspath(__file__))!r})
import numpy as np
import pullback
import pullback.numpy as jnp
from pullback import jit, lax
"""


def make_script(function):
    """Return source code that calls `function`, which sees only the imports of `_PRELUDE`."""
    return f"{_PRELUDE}{textwrap.dedent(inspect.getsource(function))}\n{function.__name__}()"


def run_command(command, timeout=120, **environment):
    """Run `command` to completion. An `environment` variable whose value is None is unset."""
    variables = {name: x for name, x in (os.environ | environment).items() if x is not None}
    with subprocess.Popen(
        command, env=variables, text=True, start_new_session=True,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
    ) as process:  # fmt: skip
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # Its children too.
            raise
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def run_in_subprocess(function, timeout=120, **environment):
    """Run `function` in a new process and return its standard output."""
    result = run_command([sys.executable, "-c", make_script(function)], timeout, **environment)
    assert result.returncode == 0, result.stderr
    assert "Exception ignored" not in result.stderr, result.stderr
    return result.stdout.strip()
