"""`export.write_c_library`: C programs that are written, linked with the object file, and run."""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback.numpy as jnp
from pullback import ShapeDtypeStruct, export, grad, jit, lax, nn, random, tree

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to link")

MAIN_PROGRAM = """
#include "policy.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct { void (*body)(void *, int); void *closure; int index; } Task;
static void *run_task(void *task) {
    Task *t = task;
    t->body(t->closure, t->index);
    return NULL;
}
void run_threads(void *launch_count, int count, void (*body)(void *, int), void *closure) {
    pthread_t threads[3];
    Task tasks[3];
    ++*(int *)launch_count;
    for (int i = 0; i < count; i++) {
        tasks[i] = (Task){body, closure, i};
        pthread_create(&threads[i], NULL, run_task, &tasks[i]);
    }
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
}
int main(void) {
    size_t sizes[] = {SIZES}, count = sizeof sizes / sizeof *sizes;
    void *a[sizeof sizes / sizeof *sizes];
    int launch_count = 0;
    for (size_t i = 0; i < count; i++) {
        a[i] = malloc(sizes[i]);  /* Exact sizes, so that valgrind sees any overrun. */
        if (i < INPUT_COUNT && fread(a[i], 1, sizes[i], stdin) != sizes[i]) return 2;
    }
    char *workspace = malloc(1 + WORKSPACE_BYTES);
    int status = CALL;
    for (size_t i = 0; i < count; i++) {
        if (i >= INPUT_COUNT && !status) fwrite(a[i], 1, sizes[i], stdout);
        free(a[i]);
    }
    free(workspace);
    fprintf(stderr, "%d %d %s", status, launch_count, policy_error_message(status));
    return 0;
}
"""


def require_programs(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def build_program(directory, f, args, *, compiler=("cc",), libraries=(), threads=False, **options):
    """Write and link a program that reads the inputs of `f`, and writes its outputs."""
    exported = export.export(jit(f))(*args)
    export.write_c_library(exported, directory, **options)
    sizes = [x.aval.nbytes for x in (*exported.in_avals, *exported.out_avals)]
    pointers = "".join(f"a[{i}], " for i in range(len(sizes))) + "workspace + 1"
    definitions = {
        "SIZES": str(sizes)[1:-1],
        "INPUT_COUNT": str(len(exported.in_avals)),
        "WORKSPACE_BYTES": "POLICY_WORKSPACE_BYTES",
        "CALL": f"policy({pointers})",
    }
    if threads:
        definitions["WORKSPACE_BYTES"] = "POLICY_PARALLEL_WORKSPACE_BYTES(3)"
        definitions["CALL"] = f"policy_parallel({pointers}, 3, run_threads, &launch_count)"
    source = re.sub("|".join(definitions), lambda match: definitions[match[0]], MAIN_PROGRAM)
    (directory / "main.c").write_text(source)
    subprocess.run([*compiler, "main.c", "policy.o", *libraries, "-lm"], cwd=directory, check=True)


def run_program(directory, args, launcher=()):
    """Return the program's output bytes, status, count of parallel launches, and message."""
    data = b"".join(np.asarray(x).tobytes() for x in tree.leaves(args))
    command = [*launcher, directory / "a.out"]
    process = subprocess.run(command, input=data, capture_output=True, timeout=60)
    assert process.returncode == 0, process.stderr.decode()
    status, launch_count, message = process.stderr.decode().split(" ", 2)
    return process.stdout, int(status), int(launch_count), message


def compute_jit_bytes(f, args):
    return b"".join(np.asarray(y).tobytes() for y in tree.leaves(jit(f)(*args)))


def make_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


FILTERS, HEAD = jnp.asarray(make_normal(8, 3, 3, 3)), jnp.asarray(make_normal(8, 5))


def classify_images(filters, images):
    features = nn.relu(lax.conv(images, filters, (1, 1), "SAME"))
    features = lax.reduce_window(features, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    return nn.log_softmax(features.mean((2, 3)) @ HEAD)


def compute_rollout_cost(weights, inputs):
    def run_step(state, x):
        return jnp.tanh(weights @ state + x), state @ state

    return lax.scan(run_step, inputs[0], inputs)[1].sum()


def mix_control_flow(x, seed):
    noise = random.normal(random.key(seed), x.shape)
    spectrum = jnp.fft.rfft(jnp.sort(x + noise))
    halved = lax.while_loop(lambda y: abs(y).max() > 1, lambda y: y / 2, spectrum)
    return (
        lax.cond(seed > 0, jnp.conj, jnp.negative, halved),
        noise > 0,
        jnp.linalg.inv(x[:9].reshape(3, 3)),
    )


PROGRAMS = {
    "gradient": (
        grad(lambda w, x: nn.softplus(x @ w).mean()), (make_normal(7, 5), make_normal(33, 7)),
    ),
    "scan": (grad(compute_rollout_cost), (make_normal(6, 6), make_normal(20, 6))),
    "network": (lambda x: classify_images(FILTERS, x), (make_normal(2, 3, 10, 10),)),
    "network_gradient": (
        grad(lambda filters, x: classify_images(filters, x)[:, 0].sum()),
        (FILTERS, make_normal(2, 3, 10, 10)),
    ),
    "control_flow": (mix_control_flow, (make_normal(200), np.int32(3))),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
def test_c_program_has_the_same_bits_as_jit(name, tmp_path):
    f, args = PROGRAMS[name]
    build_program(tmp_path, f, args)
    assert run_program(tmp_path, args) == (compute_jit_bytes(f, args), 0, 0, "Success.")
    symbols = subprocess.check_output(["nm", "policy.o"], cwd=tmp_path, text=True)
    assert not re.findall(r" [bBdDC] \S+", symbols), "it has writable data"
    assert set(re.findall(r" U (\S+)", symbols)) <= {"memcpy", "memset", "sinf", "cosf"}


def test_failed_index_is_a_status_with_a_message(tmp_path):
    def look_up(table, indices):
        return lax.map(lambda index: table[index], indices)

    table = make_normal(5)
    build_program(tmp_path, look_up, (table, np.zeros(30, np.int32)))
    indices = np.arange(30, dtype=np.int32) % 5
    assert run_program(tmp_path, (table, indices))[:2] == (table[indices].tobytes(), 0)
    indices[17] = 5
    _, status, _, message = run_program(tmp_path, (table, indices))
    assert status != 0
    assert re.fullmatch(
        r"Index <value> is out of bounds .* size 5.*test_export_c.py:\d+\)", message
    )


def test_parallel_entry_has_the_same_bits(tmp_path):
    f, args = lambda x, y: jnp.tanh(x @ y).sum(0), (make_normal(600, 200), make_normal(200, 300))
    build_program(tmp_path, f, args, threads=True, libraries=["-pthread"], thread_count=3)
    output, status, launch_count, _ = run_program(tmp_path, args)
    assert (output, status) == (compute_jit_bytes(f, args), 0) and launch_count > 0


def test_valgrind_finds_no_invalid_access(tmp_path):
    require_programs("valgrind")
    (first, first_args), (second, second_args) = PROGRAMS["network"], PROGRAMS["control_flow"]
    f, args = lambda x, y: (first(*x), second(*y)), (first_args, second_args)
    # valgrind does not emulate AVX-512.
    build_program(tmp_path, f, args, target="x86-64-v3" if platform.machine() == "x86_64" else None)
    launcher = ["valgrind", "--quiet", "--error-exitcode=3", "--leak-check=full"]
    assert run_program(tmp_path, args, launcher)[1:] == (0, 0, "Success.")


def test_arm_object_runs_under_emulation(tmp_path):
    f, args = PROGRAMS["network_gradient"]
    object_path, _ = export.write_c_library(
        export.export(jit(jnp.sin))(1.0), tmp_path, target="aarch64"
    )
    assert object_path.read_bytes()[18] == 183  # The ELF header's EM_AARCH64.
    require_programs("aarch64-linux-gnu-gcc", "qemu-aarch64-static")
    build_program(
        tmp_path, f, args, compiler=["aarch64-linux-gnu-gcc", "-static"], target="aarch64"
    )
    output, *_ = run_program(tmp_path, args, ["qemu-aarch64-static"])
    assert_allclose(np.frombuffer(output, np.float32), jit(f)(*args).ravel(), 1e-4, 1e-5)


def test_large_factorization_imports_lapack(tmp_path):
    f, args = (
        lambda a, b: jnp.linalg.solve(a, b),
        (make_normal(30, 30) + 9 * np.eye(30, dtype="f"), make_normal(30)),
    )
    _, header_path = export.write_c_library(export.export(jit(f))(*args), tmp_path)
    assert re.search(r"(?s)-llapack.*LAPACK.*sgetrf_", header_path.read_text())
    if "/" not in subprocess.check_output(["cc", "-print-file-name=liblapack.so"], text=True):
        pytest.skip("needs liblapack")
    build_program(tmp_path, f, args, libraries=["-llapack"])
    output, *_ = run_program(tmp_path, args)
    assert_allclose(np.frombuffer(output, np.float32), np.linalg.solve(*args), 1e-4, 1e-6)


@pytest.mark.parametrize("compiler", [["cc", "-std=c99"], ["c++", "-std=c++11", "-xc++"]], ids=str)
def test_header_is_valid_for_any_names(compiler, tmp_path):
    require_programs(compiler[0])
    names = ["*/ #error x /*", "line\nbreak\\", "??/", "$name é"]
    args = dict(zip(names, [True, np.int8(1), np.float16(1), np.zeros((2, 3), np.complex64)]))
    f = lambda x: (x, random.key(0))
    f.__name__ = "*/ f"
    _, header_path = export.write_c_library(export.export(jit(f))(args), tmp_path, "my_model")
    assert "input0: x['$name <U+00E9>'], complex64[2, 3]" in header_path.read_text()
    (tmp_path / "main.c").write_text(
        '#include "my_model.h"\n#include "my_model.h"\n'
        "int main(void) { return *my_model_error_message(MY_MODEL_WORKSPACE_BYTES) != 'U'; }\n"
    )
    flags = ["-Wall", "-Wextra", "-pedantic", "-Werror", "main.c", "-xnone", "my_model.o", "-lm"]
    subprocess.run([*compiler, *flags], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True)


def test_controller_example_reduces_its_cost():
    script = Path(__file__).parents[1] / "examples" / "deployment" / "mpc.py"
    output = subprocess.check_output([sys.executable, script], text=True, timeout=300)
    first_cost, last_cost = re.match(r"pullback: .* cost from (\S+) to (\S+)", output).groups()
    assert float(last_cost) < float(first_cost) / 100


def test_invalid_options_are_rejected_before_writing(tmp_path):
    exported = export.export(jit(jnp.sin))(1.0)
    for name in "", "2d", "a-b", "../f", "class", "main", "memcpy", "f\n":
        with pytest.raises(ValueError, match="name must be an identifier"):
            export.write_c_library(exported, tmp_path, name)
    with pytest.raises(ValueError, match=r"target must be .*aarch64"):
        export.write_c_library(exported, tmp_path, target="riscv")
    spec = ShapeDtypeStruct(export.symbolic_shape("b"), np.float32)
    with pytest.raises(ValueError, match="static shapes"):
        export.write_c_library(export.export(jit(jnp.sin))(spec), tmp_path)
    assert not list(tmp_path.iterdir())
