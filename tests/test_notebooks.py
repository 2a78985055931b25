"""Jupyter and pytest get pullback as `jax`, and show tracebacks without its frames."""

import os
import re
import subprocess
import sys

from jupyter_client.manager import start_new_kernel

SHAPE_ERROR = """
import jax, jax.numpy as jnp

def compute_loss(weights, x):
    return (x @ weights).sum()

def test_shapes():
    jax.jit(jax.vmap(jax.grad(compute_loss), (None, 0)))(jnp.ones((3, 2)), jnp.ones((5, 4)))
"""


def check_is_filtered(text):
    assert "(x @ weights)" in text and "f32[3,2]" in text and "frames are hidden" in text
    assert not re.search(r"pullback/\w+/\w+\.py", text)


def test_kernel_loads_the_extension_and_filters_tracebacks(tmp_path):
    manager, client = start_new_kernel(env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    try:
        run_cell = lambda code: client.execute(code, stop_on_error=False, reply=True, timeout=120)[
            "content"
        ]
        assert run_cell("%load_ext pullback")["status"] == "ok"
        assert run_cell("import jax, pullback; assert jax.jit is pullback.jit")["status"] == "ok"
        traceback = run_cell(SHAPE_ERROR + "test_shapes()")["traceback"]
        unrelated_error = run_cell("1 / 0")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    check_is_filtered(text := re.sub(r"\x1b\[[\d;]*m", "", "\n".join(traceback)))
    assert text.count("\n") < 40 and unrelated_error["ename"] == "ZeroDivisionError"


def test_pytest_filters_tracebacks(tmp_path):
    (tmp_path / "test_model.py").write_text(SHAPE_ERROR)
    command = [sys.executable, "-m", "pullback", "run", "-m", "pytest", "-p", "pytest_pullback"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 1
    check_is_filtered(result.stdout)
