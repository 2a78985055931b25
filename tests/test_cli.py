"""`pullback run` behaves like `python`, except that `import jax` resolves to pullback."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import pullback
from pullback import cli

PYTHON = [sys.executable]
RUN = [sys.executable, "-m", "pullback", "run"]
INTROSPECTION_SCRIPT = """
import atexit, pickle, sys
class Point: pass
print(sys.argv, sys.path[:2], __name__, __spec__ and __spec__.name, globals().get("__file__"))
print(sorted(globals()), sys.stdin.read())
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Point())))))
def fail(): raise KeyError(sys.argv[-1])
fail()
"""


def run_command(command, directory, **environment):
    process = subprocess.run(
        command, cwd=directory, env=os.environ | environment, input="typed", text=True,
        capture_output=True, timeout=300,
    )  # fmt: skip
    return process.returncode, process.stdout, process.stderr


def run_successfully(command, directory, **environment):
    status, out, err = run_command(command, directory, **environment)
    assert (status, err) == (0, "")
    return out.splitlines()


@pytest.mark.parametrize(
    "arguments",
    [
        ["app/__main__.py", "-m", "--help"],
        ["app", "x"],
        ["-m", "app", "-c"],
        ["-c", INTROSPECTION_SCRIPT, "x"],
        ["-u", "app/__main__.py"],
        ["-c", "raise SystemExit(7)"],
        ["-c", "raise KeyboardInterrupt"],
        ["-c", "1 +"],
        ["-c", "  print('indented')\n  1 / 0"],
        ["-m", "absent"],
    ],
    ids=lambda arguments: " ".join(arguments)[:24],
)
def test_output_traceback_and_exit_status_match_python(tmp_path, arguments):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__main__.py").write_text(INTROSPECTION_SCRIPT)
    assert run_command(RUN + arguments, tmp_path) == run_command(PYTHON + arguments, tmp_path)


def test_console_script_reports_missing_file(tmp_path):
    command = Path(sysconfig.get_path("scripts"), "pullback")
    status, _, err = run_command([command, "run", "absent.py"], tmp_path)
    assert status == 2 and "can't open file" in err and "absent.py" in err


def test_help_version_and_unknown_commands(monkeypatch, capsys):
    for flag, expected in ("--help", "pullback run -m"), ("--version", pullback.__version__):
        monkeypatch.setattr(sys, "argv", ["pullback", flag])
        cli.main()
        assert expected in capsys.readouterr().out
    monkeypatch.setattr(sys, "argv", ["pullback", "script.py"])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert "pullback run script.py" in capsys.readouterr().err


IMPORTS_SCRIPT = """
import importlib, importlib.util, pickle, sys
import numpy as np
import pullback

assert not {"scipy", "ml_dtypes", "pullback.random", "pullback.nn"} & set(sys.modules)
wide = lambda: pullback.numpy.asarray(np.zeros(1)).dtype
assert importlib.util.find_spec("jax") and wide() == np.float64, "looking must not switch dialect"

import jax.nn.initializers
import jax.numpy as jnp
from jax import config, lax, random
from jax.numpy import *
from jax.numpy.linalg import norm
from jax.tree_util import tree_map

assert wide() == np.float32 and jnp.arange(3)[7] == 2 and not config.jax_enable_x64
assert jax.grad is pullback.grad and norm is jnp.linalg.norm and sin is pullback.numpy.sin
assert jax.__version__ == jax.version.__version__ == "0.12.2" != pullback.__version__
assert importlib.import_module("jax.numpy") is jnp is jax.numpy and jnp.__name__ == "jax.numpy"
assert jax.scipy.special is sys.modules["jax.scipy.special"] and "sum" in dir(jnp)
assert pickle.loads(pickle.dumps(random.key(1))) == random.key(1)

assert jax.jit(lambda x: isinstance(x, jax.core.Tracer))(1.0)
assert jax.typeof(jnp.ones(2)) == jax.core.ShapedArray([2], "float32")
assert isinstance(jax.typeof(1), jax.core.ShapedArray)
for name in "jax.core.tracing", "jax.compiler", "jax.importer", "jax.numpy.absent", "jax.tools":
    assert importlib.util.find_spec(name) is None, name
assert not hasattr(jax, "primitives") and not hasattr(jax.core, "tree")

lax.add = None
assert pullback.lax.add, "patching jax must leave pullback alone"
assert not [name for name in sys.modules if name.startswith("jaxlib")]
try:
    jnp.absent
except AttributeError as error:
    print(error)
"""


def test_all_jax_import_forms_resolve_to_pullback(tmp_path):
    (tmp_path / "imports.py").write_text(IMPORTS_SCRIPT)
    message = "\n".join(run_successfully([*RUN, "imports.py"], tmp_path))
    assert "imports.py:" in message and "jax.numpy.absent, pullback lacks it" in message


CHILD_PROCESS_SCRIPT = """
import builtins, multiprocessing, subprocess, sys

def report(who):
    import jax
    print(who, jax.jit.__module__, jax.numpy.ones(1).dtype, builtins.customized, flush=True)

if __name__ == "__main__":
    for method in "spawn", "fork":
        child = multiprocessing.get_context(method).Process(target=report, args=[method])
        child.start()
        child.join()
    subprocess.run([sys.executable, "-c", "import family; family.report('subprocess')"])
    subprocess.run([sys.executable, "-c", "import sys; print('numpy' in sys.modules)"])
"""


def test_child_processes_inherit_import_hook_and_run_sitecustomize(tmp_path):
    (tmp_path / "family.py").write_text(CHILD_PROCESS_SCRIPT)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import builtins; builtins.customized = 1")
    lines = run_successfully(
        [*RUN, "family.py"], tmp_path, PYTHONPATH="site", JAX_ENABLE_X64="True"
    )
    children = ["spawn", "fork", "subprocess"]
    assert lines == [
        *(f"{start_method} pullback.transforms.jit float64 1" for start_method in children),
        "False",
    ]


def test_install_is_idempotent(tmp_path):
    code = "import pullback as p; p.install(); import jax; p.install(); print(jax.jit is p.jit)"
    assert run_successfully([*PYTHON, "-c", code], tmp_path) == ["True"]


def test_install_raises_after_jax_import():
    import jax  # noqa: F401

    with pytest.raises(RuntimeError, match=r"(?s)already imported.*pullback run"):
        pullback.install()
