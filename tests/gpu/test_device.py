"""Device placement, memory, DLPack, and the errors when there is no GPU."""

import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback
import pullback.numpy as jnp
from pullback import default_device, device_put, grad, jit

(CPU,) = pullback.devices("cpu")
X = np.arange(6, dtype=np.float32)


@pytest.mark.parametrize("transform", [jit, lambda f: f], ids=["jit", "eager"])
def test_computation_runs_on_operand_device(device, transform):
    weights, x = jnp.asarray(X), device_put(X, device)
    f = transform(lambda x: jnp.sum(x * weights + 1))
    for _ in range(12):  # The fast path starts at the ninth call.
        for operand, expected_device in (x, device), (weights, CPU), (X, CPU):
            assert (f(operand).device, grad(f)(operand).device) == (
                expected_device,
                expected_device,
            )
            assert f(operand) == 61
    assert transform(lambda y: x + y)(X).devices() == {device}
    assert [y.device for y in (jnp.zeros_like(x), jnp.nonzero(x)[0], x[x > 2])] == [device] * 3
    assert x.to_device(CPU).device is CPU


def test_default_device_places_uncommitted_arrays(device):
    uncommitted, double = jnp.asarray(X), jit(lambda x: x * 2)
    assert double(uncommitted).device is CPU
    with default_device(device):
        assert (pullback.default_backend(), pullback.devices()) == ("gpu", [device])
        arrays = (
            jnp.zeros(3),
            jnp.array([1, 2]),
            jnp.arange(3),
            uncommitted + 1,
            double(uncommitted),
            double(X),
        )
        assert [y.device for y in arrays] == [device] * 6
        committed = device_put(X, CPU)
        assert [y.device for y in (committed, committed + 1, double(double(committed)))] == [
            CPU
        ] * 3
        assert_array_equal(double(committed + 1), X * 2 + 2)
        assert jnp.ones(3, device=CPU).device is CPU
    assert double(uncommitted).device is CPU


def test_jax_platforms_option_sets_default_device(device):
    try:
        pullback.config.update("jax_platforms", "cuda,cpu")
        assert jnp.ones(2).device is device
    finally:
        pullback.config.update("jax_platforms", "cpu")
    assert jnp.ones(2).device is CPU


def test_captured_arrays_are_transferred_once(device, monkeypatch):
    table, sizes = jnp.arange(1000.0), []
    f, x = jit(lambda x, scale: (x[0] * table * scale).max()), device_put(X + 1, device)
    write = device.driver.write
    monkeypatch.setattr(
        device.driver, "write", lambda address, y: (sizes.append(y.nbytes), write(address, y))
    )
    assert [float(f(x, 2.125)) for _ in range(3)] == [999 * 2.125] * 3
    assert sorted(sizes) == [4, 4000]


def test_creation_functions_honor_device_argument(device):
    arrays = [
        jnp.zeros(2, device=device), jnp.full(2, 3.0, device=device), jnp.eye(2, device=device),
        jnp.arange(2, device=device), jnp.linspace(0, 1, device=device),
        jnp.array([1], device=device), jnp.ones_like(X, device=device),
        jnp.full_like(X, -1, device=device), jnp.astype(X, int, device=device),
        jnp.asarray(X).astype(int, device=device), jnp.from_dlpack(X, device=device),
        device_put({"a": X, "b": X}, {"a": device, "b": CPU})["a"],
    ]  # fmt: skip
    assert [y.device for y in arrays] == [device] * len(arrays)


def test_an_array_reads_back_as_on_the_cpu(device, tmp_path):
    x, key = device_put((X, pullback.random.key(1)), device)
    assert (repr(x), x.tolist(), float(x[2])) == (repr(jnp.asarray(X)), X.tolist(), 2.0)
    assert_array_equal(pickle.loads(pickle.dumps(x)), X)
    pullback.save(tmp_path / "x.safetensors", {"x": x})
    assert_array_equal(pullback.load(tmp_path / "x.safetensors")["x"], X)
    assert_array_equal(
        pullback.random.bits(key, (9,)), pullback.random.bits(key.to_device(CPU), (9,))
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arithmetic_is_bit_exact_with_cpu(device, dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    exponents = random.integers(limits.minexp - limits.nmant, limits.maxexp, (2, 3000))
    x, y = np.ldexp(random.uniform(-1, 1, (2, 3000)), exponents).astype(dtype)
    x[:6], y[3:9] = [0, -0.0, np.inf, -np.inf, np.nan, 1], [np.inf, 1, 0, 0, np.nan, -np.inf]
    exact = jit(lambda x, y: [x * y + x, x / y, jnp.sqrt(x), jnp.fmod(x, y), jnp.fmod(x, 0.7)])
    for actual, expected in zip(exact(*device_put((x, y), device)), exact(x, y)):
        assert_array_equal(actual, expected, strict=True)
    with np.errstate(invalid="ignore"):
        for name in "sin", "cos", "tan":
            actual = getattr(jnp, name)(device_put(x, device))
            assert_allclose(actual, getattr(np, name)(x.astype(np.float64)), 5 * limits.eps)


def test_out_of_memory_error_is_recoverable(device):
    x = device_put(np.ones(1 << 19, np.float32), device)
    for f in jnp.outer, jit(jnp.outer), jit(lambda x, y: jnp.cumsum(jnp.outer(x, y), 0)[-1]):
        with pytest.raises(MemoryError, match=r"(?s)Cannot allocate \d+\.\d GiB on the GPU.*f32\["):
            f(x, x)
        assert x.sum() == 1 << 19


def test_unsupported_features_raise_named_errors(device):
    a = device_put(np.eye(3, dtype=np.float32), device)
    with pytest.raises(NotImplementedError, match=r"(?s)Eig cannot run on a GPU.*test_device\.py"):
        jit(lambda a: jnp.linalg.eigvals(a * 2))(a)
    with pytest.raises(NotImplementedError, match="debug_nans"), pullback.debug_nans():
        a + 1
    with pytest.raises(NotImplementedError, match="cuda:0"):
        pullback.explain(jnp.sin)(a)
    with pytest.raises(ValueError, match="device_put"):
        jit(jnp.sin, backend="gpu")


@pytest.mark.parametrize("batch", [(), (3,)])
def test_large_factorisations(device, batch):
    def f(a, b):
        spd, linalg = a @ a.mT + 40 * jnp.eye(40), pullback.scipy.linalg
        factor = jnp.linalg.cholesky(spd)
        return [
            factor, jnp.linalg.cholesky(-spd), jnp.linalg.solve(spd, b), jnp.linalg.det(spd / 50),
            linalg.solve_triangular(factor, b, lower=True, trans=1), jnp.linalg.slogdet(a)[1],
            jnp.linalg.eigvalsh(spd), jnp.linalg.svdvals(a), abs(jnp.linalg.qr(a)[1]),
            *pullback.lax.linalg.lu(a), jnp.linalg.eigvalsh(spd * jnp.nan), abs(jnp.fft.rfft2(a)),
        ]  # fmt: skip

    random = np.random.default_rng(0)
    args = [random.normal(size=(*batch, 40, n)) for n in (40, 2)]
    for actual, expected in zip(jit(f)(*device_put(args, device)), jit(f)(*args), strict=True):
        assert_allclose(actual, expected, 1e-9, 1e-11)


def test_array_size_beyond_int32_range(gpu):
    def f(seed):
        x = (jnp.arange(70_001)[:, None] + jnp.arange(40_000) + seed).astype(jnp.int8)
        return x, x.T.sum(0, jnp.int32), x.ravel()[-3:]

    x, sums, last = jit(f)(device_put(1, gpu))
    row = (np.arange(40_000) + 70_001).astype(np.int8)
    assert (sums[-1], last.tolist()) == (row.sum(), row[-3:].tolist())
    assert_array_equal(x[-1], row)


def test_memory_is_reused(gpu):
    f, x = jit(lambda x: jnp.cumsum(x @ x, 0) / x.sum()), jnp.ones((512, 512), device=gpu)
    readings = []
    for _ in range(50):
        y = f(x)
        readings.append(gpu.memory_stats()["bytes_reserved"])
    assert readings[-1] == readings[5] and y[-1, 0] == 1


def test_concurrent_calls_from_host_threads(gpu):
    def run_worker(n):
        x = jnp.full((600, 600), n, jnp.float32, device=gpu)
        results[n] = {float(f(x)) for _ in range(30)}

    f, results = jit(lambda x: (x @ x @ jnp.ones(600)).max()), {}
    threads = [threading.Thread(target=run_worker, args=[n]) for n in range(4)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert results == {n: {360_000.0 * n * n} for n in range(4)}


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool", "float16", "bfloat16"])
def test_dlpack_with_pytorch(gpu, dtype):
    torch = pytest.importorskip("torch")
    torch_tensor = torch.arange(6, device="cuda").reshape(2, 3).T.to(getattr(torch, dtype))
    expected, array = torch_tensor.tolist(), jnp.from_dlpack(torch_tensor)
    torch_tensor.zero_()
    round_trip = torch.from_dlpack(array)
    assert (array.device, round_trip.is_cuda, round_trip.dtype, round_trip.tolist()) == (
        gpu,
        True,
        torch_tensor.dtype,
        expected,
    )
    round_trip.zero_()
    assert array.tolist() == expected


def test_dlpack_with_cupy(gpu):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        array = jnp.from_dlpack(cupy.arange(1 << 24, dtype=cupy.int32)[::-1])
        assert cupy.from_dlpack(array + 1)[:2].tolist() == [1 << 24, (1 << 24) - 1]
    assert_array_equal(np.from_dlpack(array, device="cpu")[-2:], [1, 0])


def run_command(*arguments, **environment):
    command = [sys.executable, "-m", "pullback", "run", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_run_on_the_gpu(gpu):
    show = "import jax; print(jax.numpy.ones(2).device, jax.devices())"
    code = (
        f"import subprocess, sys; exec({show!r}); subprocess.run([sys.executable, '-c', {show!r}])"
    )
    assert run_command("--device=gpu", "-c", code).stdout == "cuda:0 [CudaDevice(id=0)]\n" * 2


def test_run_command_fails_without_gpu():
    process = run_command("--device", "gpu", "-c", "print(1)", CUDA_VISIBLE_DEVICES="")
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr.startswith(
        ("pullback run: A GPU needs CuPy", "pullback run: There is no GPU")
    )
    assert "cpu or gpu" in run_command("--device", "tpu", "-c", "1").stderr
    assert run_command("--device", "cpu", "-c", "print(1)").stdout == "1\n"


def test_cached_eager_call_uses_argument_device(device):
    x = pullback.numpy.ones(5)
    for operand in [x] * 20 + [pullback.device_put(x, device)] * 20:
        assert pullback.numpy.zeros_like(operand).device is operand.device


def test_cached_eager_call_honors_device_argument(device):
    assert {pullback.numpy.eye(2, device="gpu").device for _ in range(20)} == {device}
