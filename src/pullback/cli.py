"""The `pullback` command. `pullback run` is `python`, except that `import jax` imports pullback.

The program runs in this process, which has already imported pullback and NumPy.
"""

import builtins
import linecache
import os
import pkgutil
import runpy
import sys
import textwrap
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

import pullback
from pullback.compat.importer import install, install_in_children
from pullback.core import tracebacks

USAGE = """\
usage: pullback run script.py [args]
       pullback run -m module [args]
       pullback run -c code [args]
       pullback run --profile[=page.html] ...
       pullback run --debug-nans ...
       pullback run --device gpu ...
       pullback compare script.py [args]
       pullback --version

`pullback run` takes the arguments of `python` and does as it does, except that `import jax`
gets pullback, in child processes too, whether or not JAX is installed.

--device gpu makes the first NVIDIA GPU the default device. It needs the extra `cuda`.

--debug-nans raises FloatingPointError when a NaN reaches a result, with the line that made it.

--profile then prints how long each function took to trace, to compile and to run, and why any
was compiled again. Given a path, it also writes that as a page, with a timeline.

`pullback compare` runs the program twice, on JAX and on pullback, and shows the time and memory
of each and the lines where their output differs. It exits with 1 unless they agree."""


def main() -> None:
    argv = sys.argv[1:]
    if argv[:1] == ["run"]:
        argv[1:] = _consume_setting_options(argv[1:])
    match argv:
        case ["-h" | "--help"] | ["run" | "compare", "-h" | "--help"]:
            print(USAGE)
        case ["-V" | "--version"]:
            print(f"pullback {pullback.__version__}")
        case ["run", option, *arguments] if option.partition("=")[0] == "--profile":
            profile_program(arguments, option.partition("=")[2])
        case ["run", *arguments]:
            run_program(arguments)
        case ["compare", program, *arguments]:
            from pullback.compat.comparison import compare_engines

            if not program.startswith("-") and not os.path.exists(program):
                _exit_with_error(f"pullback compare: there is no file {program!r}.")
            sys.exit(compare_engines([program, *arguments]))
        case _:
            _exit_with_error(USAGE)


def _consume_setting_options(arguments: list[str]) -> list[str]:
    """Move setting options to environment variables, which children inherit. Return the rest."""
    match arguments:
        case ["--debug-nans", *rest]:
            os.environ["JAX_DEBUG_NANS"] = "1"
        case [option, *rest] if option.startswith("--device="):
            rest = [*option.split("=", 1), *rest]
        case ["--device", "cpu" | "gpu" as backend, *rest]:
            try:
                pullback.config.update("default_device", backend)
            except RuntimeError as exception:
                _exit_with_error(f"pullback run: {exception}")
            os.environ["JAX_DEFAULT_DEVICE"] = backend
        case ["--device", *_]:
            _exit_with_error("pullback run: --device must be followed by cpu or gpu.")
        case [option, *rest] if option.startswith("--profile"):
            return [option, *_consume_setting_options(rest)]
        case _:
            return arguments
    return _consume_setting_options(rest)


def run_program(arguments: list[str]) -> None:
    """Run the program that `python` would run with `arguments`."""
    install()
    install_in_children()
    if not sys.flags.safe_path:
        del sys.path[0]  # Python put it there for this command, not for the program.
    sys.orig_argv = [sys.executable, *arguments]
    try:
        match arguments:
            case ["-m", module, *rest]:
                _create_main_module(["-m", *rest], os.getcwd())
                _run_module(module, alter_argv=True)
            case ["-c", code, *rest]:
                _run_code(code, ["-c", *rest])
            case [path, *_] if not path.startswith("-"):
                _run_path(os.path.join(os.getcwd(), path), arguments)
            case _:  # Options such as -u and -i need a new interpreter, and so does a prompt.
                os.execv(sys.executable, sys.orig_argv)
    except (Exception, KeyboardInterrupt):
        tracebacks.install_hooks()  # The program may have set a hook of its own.
        raise


def profile_program(arguments: list[str], html_path: str) -> None:
    """Run the program, print a profile, and write it to `html_path` unless that is empty."""
    from pullback.reports.profile import profiling

    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-m", "-c")):
        _exit_with_error(
            "pullback run: --profile must be followed by a script, -m module or -c code."
        )
    html_path = html_path and os.path.abspath(html_path)  # The program may change directory.
    if html_path and (
        os.path.isdir(html_path) or not os.access(os.path.dirname(html_path), os.W_OK)
    ):
        _exit_with_error(f"pullback run: cannot write the profile to {html_path!r}.")
    name = {"-c": "<string>", "-m": " ".join(arguments[:2])}.get(arguments[0], arguments[0])
    with profiling(name, html_path):
        run_program(arguments)


def _create_main_module(argv: list[str], directory: str) -> dict[str, Any]:
    """Create a `__main__` module that imports from `directory`, and return its globals."""
    sys.argv = argv
    if not sys.flags.safe_path:
        sys.path.insert(0, directory)
    main_globals = vars(module := ModuleType("__main__"))
    main_globals.update(__builtins__=builtins, __loader__=BuiltinImporter)
    sys.modules["__main__"] = module
    return main_globals


def _run_module(name: str, alter_argv: bool) -> None:
    # `python -m` calls this too. The public `run_module` restores `__main__` when it returns, while
    # threads and exit handlers may still need it for pickling.
    runpy._run_module_as_main(name, alter_argv)  # type: ignore[attr-defined]


def _run_code(source: str, argv: list[str]) -> None:
    code = compile(source := textwrap.dedent(source), "<string>", "exec")
    # `python -c` calls this too, so that tracebacks can show its lines.
    linecache._register_code(code, source, "<string>")  # type: ignore[attr-defined]
    exec(code, _create_main_module(argv, ""))


def _run_path(path: str, argv: list[str]) -> None:
    if pkgutil.get_importer(path):  # A directory or a zip file.
        _create_main_module(argv, path)
        if sys.flags.safe_path:
            sys.path.insert(0, path)
        _run_module("__main__", alter_argv=False)
        return
    loader = SourceFileLoader("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as exception:
        _exit_with_error(
            f"pullback run: can't open file {path!r}: [Errno {exception.errno}] "
            f"{exception.strerror}"
        )
    main_globals = _create_main_module(argv, os.path.dirname(os.path.realpath(path)))
    main_globals.update(__file__=path, __loader__=loader)
    if sys.version_info < (3, 15):
        main_globals["__cached__"] = None
    exec(compile(source, path, "exec"), main_globals)


def _exit_with_error(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)
