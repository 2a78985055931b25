"""Schedules for other CPU targets give the same results, and their object code would link."""

import os
import re
from unittest import mock

import numpy as np
import oracles
import pytest
import test_contraction
import test_convolution
from hypothesis import given, settings
from oracles import FLOAT_DTYPES

import pullback
import pullback.numpy as jnp
from pullback import lax
from pullback.backends.cpu import pipeline
from pullback.compiler.options import CompileOptions
from pullback.core.array import as_array
from pullback.core.staging import trace_closed
from pullback.loops import host, llvm_compile, target
from pullback.loops.ir import Module
from pullback.runtime import python_entry, thread_pool

ALL_TARGETS = pytest.mark.parametrize("name", target.NAMED_TARGETS)
FEWER_EXAMPLES = settings(max_examples=max(settings().max_examples // 4, 1))


def check_on_target(name, f, oracle, dtype):
    with mock.patch.dict(os.environ, PULLBACK_TARGET=name):
        assert host.get_current_target().vector_bytes == target.NAMED_TARGETS[name].vector_bytes
        oracles.check_value(f, oracle, dtype, "jit")
        oracles.check_gradients(f, oracle, dtype, "jit")


@ALL_TARGETS
@FEWER_EXAMPLES
@given(test_contraction.contraction_cases(), FLOAT_DTYPES)
def test_products_match_oracle_on_each_target(name, case, dtype):
    check_on_target(name, *test_contraction.make_function_and_oracle(case), dtype)


@ALL_TARGETS
@FEWER_EXAMPLES
@given(test_convolution.convolution_cases(), FLOAT_DTYPES)
def test_convolutions_match_oracle_on_each_target(name, case, dtype):
    check_on_target(name, *test_convolution.make_function_and_oracle(case), dtype)


@ALL_TARGETS
def test_where_with_compound_condition_matches_numpy(name):
    def select_values(where, a, b, c, d, e):
        condition = (a > 0) | (b > 0) & ((c > 0) | (d > 0) & ((e > 0) | (a < b)))
        return where(condition, a, b), where(condition & ((c < d) | (d < e)), c, 2)

    args = np.random.default_rng(0).normal(size=(5, 1000))
    with mock.patch.dict(os.environ, PULLBACK_TARGET=name):
        actual = pullback.jit(lambda *xs: select_values(jnp.where, *xs))(*args)
    np.testing.assert_array_equal(actual, select_values(np.where, *args))


def list_undefined_symbols(code):
    """Return the names of the undefined symbols in the ELF object file `code`."""
    header = np.frombuffer(code, "<u2", 32)
    sections = np.frombuffer(
        code,
        "<u4,<u4,<u8,<u8,<u8,<u8,<u4,<u4,<u8,<u8",
        header[30],
        int(header[20:24].view("<u8")[0]),
    ).tolist()
    _, _, _, _, start, size, link, *_ = next(section for section in sections if section[1] == 2)
    symbols = np.frombuffer(code, "<u4,<u2,<u2,<u8,<u8", size // 24, start).tolist()
    names = code[sections[link][4] :]
    return {
        names[name_offset:].split(b"\0")[0].decode()
        for name_offset, _, section_index, *_ in symbols
        if name_offset and not section_index
    }


def apply_mixed_operations(x, image, kernel):
    results = [lax.conv(image, kernel, (1, 1), "SAME"), pullback.nn.softmax(x @ x.T)]
    for y in x, x.astype(np.float64):
        math = jnp.exp, jnp.log, jnp.tanh, jnp.sin, jnp.arctan, jnp.round, jnp.floor, lax.erf
        results += [f(y) for f in math] + [y**y, lax.rem(y, y + 1), jnp.pad(y.T, 1).cumsum(1)]
    for dtype in "float16", "bfloat16", "int8", "uint32", "uint64", "complex64":
        y = x.astype(np.float64).astype(dtype)
        results += [(y / (y + 1)).sum(0), abs(y).astype(np.float64)]
    integers = x.astype(np.int64)
    results += [
        integers // integers[0],
        lax.clz(integers),
        lax.population_count(integers),
        x[integers[0]],
    ]
    return [*results, lax.fori_loop(0, 3, lambda i, y: y.at[i].add(y[0]).T.T[::-1], x)]


@ALL_TARGETS
def test_program_links_only_against_runtime_and_libc(name):
    shapes = (20, 37), (2, 8, 20, 20), (16, 8, 3, 3)
    types = [as_array(np.zeros(shape, np.float32)).aval for shape in shapes]
    loops = pipeline.lower_graph(
        trace_closed(apply_mixed_operations, types), CompileOptions(target.NAMED_TARGETS[name], 2)
    )
    undefined_symbols = list_undefined_symbols(
        llvm_compile.compile_object(loops.module, target.NAMED_TARGETS[name])
    )
    assert "pullback_call_back" in undefined_symbols
    allowed_pattern = r"pullback_(parallel|call_back)|mem(cpy|set)|(fmod|pow|sin|cos|tan|atan)f?"
    assert [
        symbol for symbol in undefined_symbols if not re.fullmatch(allowed_pattern, symbol)
    ] == []


@ALL_TARGETS
def test_runtime_links_only_against_python_and_libc(name):
    module = Module()
    thread_pool.emit_thread_pool(module)
    python_entry.emit_entry_points(module)
    undefined_symbols = (
        list_undefined_symbols(llvm_compile.compile_object(module, target.NAMED_TARGETS[name]))
        - python_entry.get_imports().keys()
    )
    assert {x for x in undefined_symbols if not x.startswith("Py")} == {
        "pullback_pool",
        "sched_yield",
    }
