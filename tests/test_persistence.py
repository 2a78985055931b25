"""Checkpoints: shared state, random streams, format versions and durability."""

import copy
import os
import stat
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import layers, optimizers
from pullback.core import settings

VERSION_1_PATH = Path(__file__).parent / "checkpoints" / "version1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def build_tied_model():
    shared = layers.Dense(2)
    model = layers.Sequential([shared, layers.Dropout(0.5, seed=3), shared])
    model(jnp.ones((1, 2)))
    return model


def draw_mask(model):
    return model.layers[1](jnp.ones(64), training=True)


def test_version_1_loads_and_migrates_to_version_2(path):
    model, optimizer = build_tied_model(), optimizers.SGD(0.1, momentum=0.5)
    optimizer.build(model.trainable_variables)
    like = {"model": model, "optimizer": optimizer, "step": 0}
    version_1_state = pb.load(VERSION_1_PATH, like)
    pb.save(path, version_1_state)
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata() == {"pullback_format_version": "2"}
    expected_mask = draw_mask(build_tied_model())  # Version 1 has no stream, so `like` gives it.
    for state in version_1_state, pb.load(path, like):
        kernel, bias = variables = state["model"].trainable_variables
        assert state["step"] == 2**40 + 5 and state["optimizer"].iterations == 1
        # The file has velocities of 1 and a learning rate of 0.5.
        state["optimizer"].apply([jnp.ones(v.shape) for v in variables], variables)
        assert kernel.numpy().tolist() == [[-1, 0], [1, 2]] and bias.numpy().tolist() == [3, 4]
        assert_array_equal(draw_mask(state["model"]), expected_mask)


def test_unknown_format_version_raises(path):
    safetensors.numpy.save_file({"x": np.ones(1)}, path, {"pullback_format_version": "3"})
    with pytest.raises(ValueError, match="format version 3"):
        pb.load(path)


def test_load_keeps_64_bit_values_when_x64_is_disabled(path):
    expected = {"count": np.int64([2**40 + 5]), "sum": np.float64([0.1]), "u": np.uint64([2**63])}
    with settings.override(narrow_64=True):
        pb.save(path, expected)
        actual = pb.load(path)
        for name, values in expected.items():
            assert_array_equal(np.asarray(actual[name]), values, strict=True)


def test_load_preserves_shared_variables(path):
    model = build_tied_model()
    like = model, {"kernel": model.layers[0].kernel}, model.trainable_variables
    pb.save(path, like)
    loaded, by_name, variables = pb.load(path, like)
    assert loaded.layers[0] is loaded.layers[2] is not model.layers[0]
    assert by_name["kernel"] is variables[0] is loaded.layers[0].kernel


def test_load_keeps_copies_separate_and_rejects_conflicting_values(path):
    model = build_tied_model()
    average = pb.tree.map(lambda x: x + 1, model)
    pb.save(path, (model, average))
    for like in (model, average), (model, copy.deepcopy(model)):
        first, second = pb.load(path, like)
        assert_array_equal(second.layers[0].kernel, first.layers[0].kernel + 1)
    with pytest.raises(ValueError, match="are one variable in `like`"):
        pb.load(path, (model, model))


@pytest.mark.parametrize("transform", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_resumed_run_continues_dropout_stream(path, transform):
    step, model, like = transform(draw_mask), build_tied_model(), build_tied_model()
    first_mask = step(model)
    pb.save(path, model)
    expected = [step(model) for _ in range(2)]
    loaded = pb.load(path, like)
    assert_array_equal([step(loaded) for _ in range(2)], expected)
    assert_array_equal(step(like), first_mask)
    assert pb.tree.structure(loaded) == pb.tree.structure(model)


def test_model_without_dropout_ignores_saved_streams(path):
    pb.save(path, model := build_tied_model())
    loaded = pb.load(path, layers.Sequential([model.layers[0], jnp.tanh, model.layers[0]]))
    assert_array_equal(loaded.layers[0].kernel, model.layers[0].kernel)


def test_save_rejects_targets_that_are_not_regular_files(tmp_path):
    os.mkfifo(fifo_path := tmp_path / "fifo")
    (link_path := tmp_path / "link").symlink_to(fifo_path)
    for target in fifo_path, link_path, tmp_path:
        with pytest.raises(OSError, match="not a regular file"):
            pb.save(target, [1.0])
    assert fifo_path.is_fifo() and sorted(tmp_path.iterdir()) == [fifo_path, link_path]


def test_save_syncs_file_and_then_directory(path, monkeypatch):
    events = []

    def record_sync(descriptor):
        events.append((stat.S_IFMT(os.fstat(descriptor).st_mode), path.exists()))

    monkeypatch.setattr(os, "fsync", record_sync)
    pb.save(path, [1.0])
    assert events == [(stat.S_IFREG, False), (stat.S_IFDIR, True)]


def test_save_does_not_copy_arrays(path):
    values = np.arange(1 << 22, dtype=np.float32).reshape(1024, -1)
    arrays = {"array": jnp.array(values), "transposed": values.T, "swapped": values.astype(">f4")}
    save = pb.save
    tracemalloc.start()
    try:
        save(path, arrays)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < values.nbytes / 4
    for name, actual in safetensors.numpy.load_file(path).items():
        assert_array_equal(actual, arrays[name])
