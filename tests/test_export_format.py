"""The export file format: its table of operations, its stored samples, and invalid files."""

import dataclasses
import gc
import importlib
import json
import pickle
import pkgutil
import re
import tracemalloc
from pathlib import Path

import export_programs
import numpy as np
import pytest
import safetensors.numpy
from export_programs import MATRIX, WEIGHTS
from fuzz import export_loader
from numpy.testing import assert_allclose

import pullback
from pullback import export, grad, tree
from pullback.core import dtypes
from pullback.core.primitive import Primitive
from pullback.export import container
from pullback.export.legalization import can_legalize
from pullback.export.operations import ELEMENTWISE, OPERATIONS
from pullback.export.schema import DTYPE, DTYPE_NAMES
from pullback.primitives.elementwise import Elementwise

SAMPLES = Path(__file__).parent / "exported"
POLICY = (SAMPLES / "policy.v1.safetensors").read_bytes()
EVERY_OPERATION = (SAMPLES / "every_operation.v1.safetensors").read_bytes()
OPERATION_NAMES = {*ELEMENTWISE, *OPERATIONS, "constant", "derivative"}

COMPILER_PACKAGES = ("pullback.backends", "pullback.compiler")
NEVER_EXPORTED = {
    "Callback": "calls Python",
    "SortedSchur": "calls a Python predicate",
    "Butterflies": "created by the compiler",
    "VectorizedLapack": "created by the compiler",
    "Lapack": "created by the compiler",
    "MapMatrices": "created by the compiler",
    "TopK": "created by the compiler",
}


def import_primitive_modules():
    for module in pkgutil.walk_packages(pullback.__path__, "pullback."):
        if not re.search(r"\.(backends|compat|runtime|reports|__main__)\b", module.name):
            importlib.import_module(module.name)


def list_subclasses(cls):
    return [x for child in cls.__subclasses__() for x in (child, *list_subclasses(child))]


def test_every_primitive_is_stored_or_decomposes():
    """If this fails, give the primitive a `decompose`, or a row in `export/operations.py`."""
    import_primitive_modules()
    classes = [
        cls for cls in list_subclasses(Primitive)
        if cls.__module__.startswith("pullback.") and not issubclass(cls, Elementwise)
        and not cls.__module__.startswith(COMPILER_PACKAGES) and not cls.__subclasses__()
    ]  # fmt: skip
    unsupported = {cls.__name__ for cls in classes if not can_legalize(object.__new__(cls))}
    assert unsupported == NEVER_EXPORTED.keys()
    functions = [x for x in gc.get_objects() if issubclass(type(x), Elementwise)]
    assert len(functions) > len(ELEMENTWISE)
    assert [x.name for x in functions if not can_legalize(x)] == []


def test_every_field_of_a_stored_primitive_is_mapped():
    """A new field needs an attribute, or a default that stands for its absence from old files."""
    for name, operation in OPERATIONS.items():
        assert all(
            x.default is not dataclasses.MISSING for x in operation.list_unmapped_fields()
        ), name


def test_every_dtype_is_stored():
    assert dtypes.ML_DTYPE_NAMES - set(DTYPE_NAMES) == set()
    assert tuple(DTYPE.write(DTYPE.read(name)) for name in DTYPE_NAMES) == DTYPE_NAMES


def test_every_operation_is_documented():
    page = (Path(__file__).parents[1] / "docs" / "export-format.md").read_text()
    attributes = {name for operation in OPERATIONS.values() for name in operation.attributes}
    assert (OPERATION_NAMES | attributes) - set(re.findall(r"`(\w+)`", page)) == set()


def test_version_1_sample_with_a_symbolic_batch_and_a_vjp():
    loaded, state = export.deserialize(POLICY), MATRIX[:2] / 8
    actions = np.tanh(state @ WEIGHTS)
    call = lambda state, index=1: loaded.call({"state": state, "index": index}, gain=2.0)
    result = call(state)
    assert_allclose(result["actions"], 2 * actions, 1e-5)
    assert_allclose(
        [result["mean"], result["second"]], [2 * actions.mean(), 2 * actions[0, 1]], 1e-5
    )
    assert_allclose(grad(lambda x: call(x)["mean"])(state), (1 - actions**2) @ WEIGHTS.T / 2, 1e-5)
    with pytest.raises(IndexError, match=r"Index 4 .* size 4.*export_programs\.py:\d+"):
        call(state, 4)


def test_version_1_sample_of_every_operation():
    document, _ = container.read_container(EVERY_OPERATION)
    assert set(re.findall(r'"op": "(\w+)"', json.dumps(document))) == OPERATION_NAMES
    with pullback.disable_jit():
        actual = export.deserialize(EVERY_OPERATION).call(MATRIX)
        expected = export_programs.apply_every_operation(pullback.numpy.asarray(MATRIX))
    for (path, x), y in zip(tree.leaves_with_path(actual), tree.leaves(expected), strict=True):
        assert_allclose(x, y, 1e-4, 1e-6, err_msg=str(path), strict=True)


def change_version(version):
    return safetensors.numpy.save({}, {"pullback_export_version": version})


@pytest.mark.parametrize(("blob", "message"), [
    (b"", "it is empty"),
    (POLICY[:40], "truncated"),
    (POLICY[:-1], "truncated"),
    (POLICY[:-1] + b"\xff", "checksum does not match"),
    (pickle.dumps(np.arange(9)), "not in pullback's export format"),
    (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    (safetensors.numpy.save({"weights": WEIGHTS}), "holds no exported function"),
    (change_version("2"), "format version 2, but .* up to version 1"),
    (change_version("one"), "its version is 'one'"),
], ids=lambda x: x if isinstance(x, str) else "")  # fmt: skip
def test_invalid_file_has_a_clear_error(blob, message):
    with pytest.raises(ValueError, match=message):
        export.deserialize(blob)


def test_changing_any_byte_is_detected():
    header_padding = re.compile(rb"\} *").match(POLICY, POLICY.index(b"]}}") + 2).span()
    for index in [*range(header_padding[1]), *range(header_padding[1], len(POLICY), 37)]:
        damaged = bytearray(POLICY)
        damaged[index] ^= 1 << index % 8
        with pytest.raises(ValueError, match=r"Cannot load the file|format version"):
            export.deserialize(damaged)


def replace_graph(nodes, output_shape):
    """Return a file whose graph maps a float32[3] by `nodes`, with a correct checksum."""
    blob = export.export(pullback.jit(lambda x: x))(MATRIX[0]).serialize()
    document, tensors = container.read_container(bytes(blob))
    graph = document["programs"][0]["cases"][0]["graph"]
    graph.update(nodes=nodes, outputs=[len(nodes)])
    graph["output_types"][0]["shape"] = output_shape
    return container.write_container(document, tensors)


@pytest.mark.parametrize(("node", "message"), [
    ({"op": "slice", "operands": [0], "ranges": [[1, 3, 1]]}, "slice is invalid"),
    ({"op": "reshape", "operands": [0], "shape": [4]}, "reshape is invalid"),
    ({"op": "add", "operands": [0, 1]}, r"integer in \[0, 0\], but got 1"),
    ({"op": "add", "operands": [0]}, "add is invalid"),
    ({"op": "popcount", "operands": [0]}, "takes integer arrays"),
    ({"op": "eval", "operands": [0]}, "'eval' is unknown"),
    ({"op": "broadcast", "operands": [0], "shape": [2**47, 3]}, "bytes"),
])  # fmt: skip
def test_graph_is_verified_as_it_loads(node, message):
    with pytest.raises(ValueError, match=f"node 0: .*{message}"):
        export.deserialize(replace_graph([node], [3]))


def test_loading_allocates_nothing_for_the_shapes_that_a_file_declares():
    blob = replace_graph([{"op": "broadcast", "operands": [0], "shape": [2**40, 3]}], [2**40, 3])
    tracemalloc.start()
    try:
        assert export.deserialize(blob).out_avals[0].shape == (2**40, 3)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_deep_nesting_is_rejected():
    text = b'{"a":' + b"[" * 200_000
    with pytest.raises(ValueError, match=r"nested too deeply|JSON is invalid"):
        export.deserialize(len(text).to_bytes(8, "little") + text)


def test_mutated_documents_load_or_are_rejected():
    seeds = export_loader.list_seed_documents()
    assert 20 < sum(export_loader.check_mutant(seeds, seed) for seed in range(600)) < 300
