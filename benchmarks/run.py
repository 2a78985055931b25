"""Time pullback beside its peers on the same work, in one run, and check that they agree.

    python benchmarks/run.py                  # every workload, against the peers that are installed
    python benchmarks/run.py conv --draw 7    # one group, at other sizes
    python benchmarks/run.py wider untouched  # thirty programs from other fields, against JAX
    python benchmarks/run.py --engines jax torch torch.compile pullback
    python benchmarks/run.py --markdown table.md --chart chart.svg
    python benchmarks/run.py conv batched loops --device gpu

Each engine has a process of its own, and they take turns. A time is the median of three rounds.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import inputs
import numpy as np
import summary
from summary import Result

GROUPS = {
    "conv": "conv_image_grad conv_dense_grad conv_grouped_grad conv_depthwise_grad "
    "conv1d_grouped_tiny conv1d_grouped_grad",
    "batched": "per_example_mlp clipped_grad_mlp per_example_cnn rowwise_jacobian mlp_jacobian "
    "pinn_grad",
    "train": "train_small_mlp train_mlp transformer_grad lstm_grad graph_grad",
    "loops": "ode_grad kalman_filter leapfrog heat_stencil",
    "kernels": "nbody_grad gelu softmax cumsum layer_norm_grad matmul batched_matmul "
    "batched_solve sort top_k random_normal",
    "calls": "call_scalar call_pytree eager_ops eager_grad",
    # Four formulations of one algorithm, and a plain gradient. Excluded from every mean.
    "clipping": "plain_grad_mlp clipped_grad_mlp clipped_norms_first clipped_einsum clipped_mean",
    # These have no PyTorch versions, and run only when named.
    "wider": "upsampling_grad volume_conv_grad wavenet_grad pooling_grad batch_group_norm_grad "
    "rotary_attention_grad gru_grad state_space_grad newton_roots conjugate_gradients "
    "gaussian_process_grad rigid_alignment mixture_em particle_mesh rank_statistics "
    "spectrogram_grad split_step_waves quantum_circuit_grad particle_filter topic_model",
    "untouched": "inverted_residual_grad unet_grad cached_decoding ctc_loss_grad curve_fits "
    "canonical_correlations elastic_mesh_grad sliced_wasserstein_grad phase_retrieval gibbs_chains",
}
DEFAULT_GROUPS = [group for group in GROUPS if group not in ("wider", "untouched")]
ENGINES = "jax", "torch", "torch.compile", "pullback"
TOLERANCE = 2e-3
"""The maximum norm of a result's error, relative to the norm of the first engine's result."""


class Engine:
    def __init__(self, name, options, temp_directory):
        self.name, self.result = name, Path(temp_directory, f"{name}.npz")
        runner = ["-m", "pullback", "run"] if name == "pullback" else []
        # A pinned OpenBLAS kernel would slow the peers; a warm cache would hide compile time.
        env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        env["PULLBACK_CACHE_DIR"] = str(Path(temp_directory, "cache"))
        env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The engines share a GPU's memory.
        worker = Path(__file__).with_name("worker.py")
        sizes = options.draw, options.stretch
        command = [sys.executable, *runner, worker, name, *map(str, sizes), options.device]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
        )

    def send_request(self, *request):
        try:
            print(json.dumps(request), file=self.process.stdin, flush=True)
            reply = json.loads(self.process.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError):
            sys.exit(f"{self.name} died on {request}")
        time.sleep(0.03)  # Let its spinning threads sleep before the next engine runs.
        if "error" in reply:
            print(f"  {self.name}: {reply['error']}", file=sys.stderr)
        return reply.get("value")


def compute_relative_error(path, reference_path):
    with np.load(path) as actual, np.load(reference_path) as expected:
        if [actual[k].shape for k in actual] != [expected[k].shape for k in expected]:
            return np.inf
        norm = np.linalg.norm
        return np.max(
            [norm(actual[k] - expected[k]) / (norm(expected[k]) + 1e-12) for k in expected]
        )


def benchmark_case(group, case, engines, options):
    first_call_seconds = {
        engine.name: engine.send_request("load", case, str(engine.result)) for engine in engines
    }
    loaded_engines = [engine for engine in engines if first_call_seconds[engine.name] is not None]
    for engine in loaded_engines[1:]:
        torch_and_other = engine.name.startswith("torch") != loaded_engines[0].name.startswith(
            "torch"
        )
        if case == "random_normal" and (torch_and_other or engine.name == "torch.compile"):
            continue  # They have different generators.
        if (
            not (error := compute_relative_error(engine.result, loaded_engines[0].result))
            < TOLERANCE
        ):
            print(
                f"  {engine.name}: differs from {loaded_engines[0].name} by {error:.1e}",
                file=sys.stderr,
            )
            loaded_engines.remove(engine)
    rounds = [
        [engine.send_request("measure", options.seconds / 3) for engine in loaded_engines]
        for _ in range(3)
    ]
    steady_seconds = {
        engine.name: statistics.median(times) for engine, times in zip(loaded_engines, zip(*rounds))
    }
    result = Result(group, case, first_call_seconds, steady_seconds)
    if (
        case in ("matmul", "conv_dense_grad")
        and "pullback" in steady_seconds
        and options.device == "cpu"
    ):
        result.flop_count = inputs.count_flops(case, options.draw)
        result.peak = loaded_engines[-1].send_request("measure_peak_flops")
    return result


def parse_options(description=__doc__):
    installed = [name for name in ("jax", "torch", "pullback") if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="groups, or parts of workloads' names")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=installed)
    parser.add_argument("--draw", type=int, default=0, help="0: listed sizes; others: moved")
    parser.add_argument("--stretch", type=int, default=1, help="multiplies each first size")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="gpu: larger sizes")
    parser.add_argument("--seconds", type=float, default=0.45, help="per workload and engine")
    parser.add_argument("--at-least", type=float, default=0, help="the geometric mean to reach")
    parser.add_argument("--markdown", type=Path, help="where to write the tables")
    parser.add_argument("--chart", type=Path, help="where to write the chart, as SVG")
    options = parser.parse_args()
    options.engines = [name for name in ENGINES if name in options.engines]  # pullback is last.
    options.cases = [
        (group, case)
        for group, members in GROUPS.items()
        for case in members.split()
        if any(
            name == group if name in GROUPS else name in case
            for name in options.names or DEFAULT_GROUPS
        )
    ]
    if not options.cases:
        parser.error(f"no workload matches. The groups are {', '.join(GROUPS)}.")
    return options


def main():
    options, results = parse_options(), []
    with tempfile.TemporaryDirectory() as temp_directory:
        engines = [Engine(name, options, temp_directory) for name in options.engines]
        print(f"{'µs a call (first call, ms)':28}", *(f"{name:>20}" for name in options.engines))
        for group, case in options.cases:
            results.append(benchmark_case(group, case, engines, options))
            cells = results[-1].format_cells(options.engines)
            print(f"{case:28}", *(f"{cell:>20}" for cell in cells), flush=True)
        for engine in engines:
            engine.process.communicate()
    print(*summary.generate_findings(results), sep="\n")
    if options.markdown:
        options.markdown.write_text(
            summary.format_markdown(results, options.engines, options.draw), "utf-8"
        )
    if options.chart:
        options.chart.write_text(summary.render_chart(results), "utf-8")
    includes_pullback = "pullback" in options.engines
    if failed := [
        result.case for result in results if includes_pullback and "pullback" not in result.steady
    ]:
        sys.exit(f"Wrong or not run: {' '.join(failed)}")
    if options.at_least and (summary.compute_mean_speedup(results) or 0) < options.at_least:
        sys.exit(f"The geometric mean is under {options.at_least}.")


if __name__ == "__main__":
    main()
