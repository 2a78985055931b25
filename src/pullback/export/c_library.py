"""Write an exported function as an object file and a header."""

import os
import re
from dataclasses import replace
from pathlib import Path

from pullback.backends.cpu.standalone.library import build_library
from pullback.backends.cpu.standalone.object_file import compile_library
from pullback.compiler.options import CompileOptions
from pullback.core.errors import make_error
from pullback.export.c_header import format_header
from pullback.export.exported import Exported
from pullback.loops.host import get_current_target
from pullback.loops.target import NAMED_TARGETS, Target
from pullback.runtime.thread_count import validate_count

_TARGETS = {
    "x86-64": replace(NAMED_TARGETS["sse"], cpu="x86-64"),
    **{x.cpu: x for x in NAMED_TARGETS.values() if x.is_x86},
    **dict.fromkeys(["aarch64", "arm64"], NAMED_TARGETS["neon"]),
    **NAMED_TARGETS,
}
_RESERVED_NAMES = frozenset(
    """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long main mutable namespace new noexcept not
    not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
    restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using
    virtual void volatile wchar_t while xor xor_eq NULL offsetof std
    memcpy memmove memset sin sinf cos cosf tan tanf fmod fmodf fma fmaf floor floorf ceil ceilf
    trunc truncf rint rintf
    """.split()  # noqa: SIM905
)
"""The keywords of C and C++, and the C library functions that generated code calls."""


def _get_target(name: str | None) -> Target:
    if name is None:
        return get_current_target()
    if name not in _TARGETS:
        message = f"target must be None or one of {', '.join(_TARGETS)}, but got {name!r}."
        raise make_error(ValueError, message)
    return _TARGETS[name]


def write_c_library(
    exported: Exported, output_directory: str | os.PathLike[str], name: str = "policy",
    target: str | None = None, *, thread_count: int = 1,
) -> tuple[Path, Path]:  # fmt: skip
    """Write `{name}.o` and `{name}.h`, and return their paths. No C compiler is involved.

    `target` is this machine by default, or a Linux machine with the CPU "x86-64", "x86-64-v2" to
    "x86-64-v4", or "aarch64". The kernels are scheduled for `thread_count` threads, and both entry
    points give the same results for any count.
    """
    if not isinstance(exported, Exported):
        message = f"write_c_library takes an Exported, but got a {type(exported).__name__}."
        raise make_error(TypeError, message, fix="Pass export(jit(f))(*args).")
    is_identifier = isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)
    if not is_identifier or name in _RESERVED_NAMES or name.startswith("pullback_"):
        message = f"name must be an identifier that C and C++ do not reserve, but got {name!r}."
        raise make_error(ValueError, message)
    if dimensions := exported.program.dimension_names:
        raise make_error(
            ValueError, f"A C library has static shapes, but {dimensions} are symbolic.",
            fix="Choose the sizes: export(jit(exported.call))(*args).",
        )  # fmt: skip
    options = CompileOptions(_get_target(target), validate_count(thread_count, "thread_count"))
    graph, captured = exported.program.instantiate(())
    library = build_library(graph, [x.values for x in captured], name, options)
    code = compile_library(library, options.target)
    header = format_header(
        name, exported.signature, graph.in_types[len(captured) :], graph.out_types, library,
        options.target,
    )  # fmt: skip
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    object_path, header_path = (Path(output_directory, name + suffix) for suffix in (".o", ".h"))
    object_path.write_bytes(code)
    header_path.write_text(header, "ascii")
    return object_path, header_path
