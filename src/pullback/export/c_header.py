"""The text of a C library's header."""

import string
from collections.abc import Sequence
from typing import NamedTuple

from pullback.backends.cpu.standalone.library import Library
from pullback.backends.cpu.standalone.object_file import get_fortran_symbol
from pullback.core.types import ArrayType
from pullback.export.exported import Signature
from pullback.export.schema import DTYPE, SMALL_DTYPE_NAMES
from pullback.loops.target import Target

_SPECIAL_C_TYPES = {
    "bool": ("bool", ""), "float32": ("float", ""), "float64": ("double", ""),
    "float16": ("uint16_t", "the bits of each float16"),
    "bfloat16": ("uint16_t", "the bits of each bfloat16"),
    "complex64": ("float", "pairs of real and imaginary parts"),
    "complex128": ("double", "pairs of real and imaginary parts"),
    **dict.fromkeys(
        ["threefry_key", "rbg_key", "unsafe_rbg_key"],
        ("uint32_t", "the words of each key, as random.key_data gives them"),
    ),
    **dict.fromkeys(SMALL_DTYPE_NAMES, ("uint8_t", "the bits of each element in one byte")),
    "float0": ("void", "no data, so it may be NULL"),
}  # fmt: skip
"""The element type of each dtype other than the integers, and a note on its layout."""
_COMMENT_CHARACTERS = frozenset(
    string.ascii_letters + string.digits + " !\"#$%&'()+,-.:;<=>@[]^_`{|}~"
)
"""Printable ASCII without the characters of comment delimiters, line splices and trigraphs."""

_HEADER = string.Template("""\
/* The function $function_name, compiled by pullback for $target.
 * Link with: cc main.c $name.o $libraries
 *$lapack_note
 * Arrays are contiguous and row-major, and a scalar is passed by pointer. An output
 * must not overlap an input, another output or the workspace.
 *
$parameter_table
 */
#ifndef PULLBACK_${macro}_H
#define PULLBACK_${macro}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The size of `workspace`, which needs no alignment or initialization. */
#define ${macro}_WORKSPACE_BYTES $workspace_bytes
#define ${macro}_PARALLEL_WORKSPACE_BYTES(thread_count) \\
    ((size_t)$shared_bytes + (size_t)$scratch_bytes * (size_t)(thread_count))

#ifdef __cplusplus
extern "C" {
#endif

/* Runs on the calling thread. It allocates nothing and has no global state, so calls
 * may overlap if each has its own workspace. Returns 0, or the status of a failed
 * check, after which the outputs are unspecified. */
int $name($parameters);

/* Must call body(closure, index) once for each index in [0, count), in any order and
 * on any threads, and return after all calls have. count is at most thread_count. */
typedef void (*${name}_parallel_for)(
    void *user_data, int count, void (*body)(void *closure, int index), void *closure);

/* Gives the same results as $name, and runs large kernels through parallel_for.
 * `workspace` has ${macro}_PARALLEL_WORKSPACE_BYTES(thread_count) bytes. */
int ${name}_parallel($parameters,
    int thread_count, ${name}_parallel_for parallel_for, void *user_data);

/* Returns the message of a status, as a static UTF-8 string. */
const char *${name}_error_message(int status);

#ifdef __cplusplus
}
#endif

#endif
""")


class _Parameter(NamedTuple):
    declaration: str
    description: str


def _escape_comment(text: str) -> str:
    """Return `text` with every character that could end or extend a comment as a code point."""
    return "".join(x if x in _COMMENT_CHARACTERS else f"<U+{ord(x):04X}>" for x in text)


def _list_parameters(
    prefix: str, qualifier: str, names: Sequence[str], types: Sequence[ArrayType]
) -> list[_Parameter]:
    parameters = []
    for index, (name, aval) in enumerate(zip(names, types, strict=True)):
        dtype_name = DTYPE.write(aval.dtype)
        c_type, note = _SPECIAL_C_TYPES.get(dtype_name, (f"{dtype_name}_t", ""))
        description = f"{prefix}{index}: {_escape_comment(name)}, {dtype_name}{list(aval.shape)}"
        declaration = f"{qualifier}{c_type} *{prefix}{index}"
        parameters.append(
            _Parameter(declaration, f"{description}, {note}" if note else description)
        )
    return parameters


def format_header(
    name: str, signature: Signature, in_types: Sequence[ArrayType], out_types: Sequence[ArrayType],
    library: Library, target: Target,
) -> str:  # fmt: skip
    parameters = [
        *_list_parameters("input", "const ", signature.input_names, in_types),
        *_list_parameters("output", "", signature.output_names, out_types),
    ]
    declarations = [*(x.declaration for x in parameters), "void *workspace"]
    routines = sorted(set(map(get_fortran_symbol, library.lapack_ops)))
    lapack_note = (
        f"\n * It imports these LAPACK and BLAS routines, with 32-bit integers:"
        f"\n *   {', '.join(routines)}"
        "\n * Their rounding, threads and allocations are those of the library that you link.\n *"
    )
    return _HEADER.substitute(
        name=name, macro=name.upper(), function_name=_escape_comment(signature.name),
        target=f"{target.triple} ({target.cpu})",
        libraries="-llapack -lblas -lm" if routines else "-lm",
        lapack_note=lapack_note if routines else "",
        parameter_table="\n".join(f" *   {x.description}" for x in parameters),
        parameters=",".join(f"\n    {x}" for x in declarations),
        workspace_bytes=library.workspace_bytes, shared_bytes=library.shared_bytes,
        scratch_bytes=library.scratch_bytes,
    )  # fmt: skip
