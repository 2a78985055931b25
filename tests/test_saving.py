"""Dataclasses as pytrees, and viewing, saving and loading any pytree."""

import dataclasses
import os
import pickle
from html.parser import HTMLParser

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import layers, optimizers


@pb.dataclass(static="unit")
class Line:
    slope: pb.Array
    unit: str = "m"
    power: int = pb.tree.static(default=2)

    def __post_init__(self):
        object.__setattr__(self, "slope", jnp.array(self.slope, float))


def test_dataclass_transforms_bypass_constructor():
    line, f = Line([1, 2]), lambda line: (line.slope**line.power).sum()
    assert pb.jit(pb.grad(f))(line).slope.tolist() == [2, 4]
    assert pb.hessian(f)(line).slope.slope.tolist() == [[2, 0], [0, 2]]
    assert vars(pb.tree.map(str, line)) == {"slope": "[1. 2.]", "unit": "m", "power": 2}
    with pytest.raises(dataclasses.FrozenInstanceError):
        line.unit = "cm"
    with pytest.raises(ValueError, match="no field `size`"):
        pb.dataclass(static=["size"])(type("Empty", (), {}))


def test_view_reports_leaf_statistics():
    view = pb.view({
        "big": np.float64([3e200, 4e200]), "bad": jnp.array([np.nan, 2, np.inf, np.nan]),
        "line": Line([]), "name": "x" * 99, "key": pb.random.key(0),
        "half": jnp.ones((2, 2), ml_dtypes.bfloat16), "step": 7,
    })  # fmt: skip
    lines = [" ".join(line.split()) for line in repr(view).splitlines()]
    assert lines[1:4] == [
        "['bad'] [4] float32 2 2 NaN, 1 inf",
        "['big'] [2] float64 5e+200",
        "['half'] [2,2] bfloat16 2",
    ]
    assert lines[5] == "['line'].slope [0] float32 0" and lines[6].endswith("xxx...")
    assert lines[-1] == "7 leaves, 12 elements, 56 bytes; 1 not finite"
    outputs = []
    pb.jit(lambda x: outputs.append(repr(pb.view(x))))(jnp.ones(3))
    assert "[3]" in outputs[0] and "traced" in outputs[0]


def test_view_escapes_html_and_control_characters():
    class ControlCharacterRepr:
        def __repr__(self):
            return "<i>\x1b[2J\n"

    class TagCollector(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)

        def handle_data(self, data):
            texts.append(data)

    tags, texts, view = set(), [], pb.view({"<b>&amp;": ControlCharacterRepr()})
    TagCollector().feed(view._repr_html_())
    assert tags == {"table", "caption", "tr", "th", "td"}
    assert "['<b>&amp;']" in texts and r"<i>\x1b[2J\n" in texts
    assert "\x1b" not in repr(view) and len(repr(view).splitlines()) == 3


@pytest.fixture
def path(tmp_path):
    return tmp_path / "état 1.safetensors"


def test_all_leaf_types_round_trip(path):
    dtypes = [bool, "uint8", "int64", "float16", ml_dtypes.bfloat16, "float64", "complex64"]
    tree = {
        "arrays": [jnp.arange(3).astype(dtype) for dtype in dtypes], "line": Line([1, 2], "km"),
        "turned": np.arange(6.0).reshape(2, 3).T, "empty": jnp.ones((0, 2)), "none": None,
        "scalars": (jnp.float32(np.nan), np.int8(3), 2**40, 0.1, True),
        "swapped": np.ones(2, ">f4"),
    }  # fmt: skip
    pb.save(path, tree)
    loaded = pb.load(path, pb.tree.map(lambda x: x * False if type(x) is not bool else False, tree))
    assert pb.tree.structure(loaded) == pb.tree.structure(tree)
    for actual, expected in zip(pb.tree.leaves(loaded), pb.tree.leaves(tree)):
        assert type(actual) is type(expected)
        assert_array_equal(actual, expected)
    keys = pb.random.split(pb.random.key(1))
    pb.save(path, keys)
    assert (pb.load(path, pb.eval_shape(lambda: keys)) == keys).all()


def test_leaf_names_are_dotted_paths_readable_by_safetensors(path):
    pb.save(path, {"net": layers.Sequential([layers.Dense(2, input_shape=[3])])})
    names = ["net.layers.0.bias", "net.layers.0.kernel"]
    assert sorted(safetensors.numpy.load_file(path)) == list(pb.load(path)) == names


def test_training_resumes_from_checkpoint(path):
    def create_state():
        v, adam = pb.Variable([1.0, 2.0]), optimizers.Adam(0.1)
        adam.build([v])
        return v, adam

    def run_step(v, adam):
        adam.apply([v * v], [v])
        return v.numpy()

    state = create_state()
    run_step(*state)
    pb.save(path, state)
    assert_array_equal(run_step(*pb.load(path, create_state())), run_step(*state))


def test_load_mismatch_error_names_leaf(path):
    pb.save(path, {"encoder": {"weight": jnp.ones((2, 3))}})
    mismatches = {
        r"`encoder.weight`.*float32\[2,3\].*float32\[3,2\]": {"weight": jnp.ones((3, 2))},
        r"`encoder.weight`.*float32\[2,3\].*int32\[2,3\]": {"weight": jnp.ones((2, 3), int)},
        "'encoder.weight' renamed to 'encoder.weights'": {"weights": jnp.ones((2, 3))},
        "'encoder.weight' +is not in the tree": {},
    }
    for pattern, encoder in mismatches.items():
        with pytest.raises(ValueError, match=f"(?s){pattern}"):
            pb.load(path, {"encoder": encoder})


def test_failed_save_preserves_existing_file(path, monkeypatch):
    pb.save(path, [1.0])
    with pytest.raises(TypeError, match=r"`0\.name`.* no str"):
        pb.save(path, [{"name": "text"}])
    with pytest.raises(ValueError, match=r"both be named 'a\.b'"):
        pb.save(path, {"a.b": 1, "a": {"b": 2}})

    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        pb.save(path, [2.0])
    assert pb.load(path, [0.0]) == [1.0] and list(path.parent.iterdir()) == [path]


def test_save_preserves_symlink_and_permissions(path):
    pb.save(path, [1.0])
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    pb.save(link, [2.0])
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert pb.load(path, [0.0]) == [2.0]


def test_load_rejects_invalid_files(path):
    pb.save(path, [jnp.ones(9)])
    for contents in b"", path.read_bytes()[:-1], path.read_bytes() + b"\n", pickle.dumps([1.0]):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="is not a safetensors file"):
            pb.load(path)
