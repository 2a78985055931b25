"""One engine's worker process. It serves JSON-lines requests to load and time workloads."""

import json
import os
import statistics
import sys
import time

import gpu_inputs
import inputs
import numpy as np
from process_memory import read_peak_bytes


class Worker:
    def __init__(self, engine, draw, stretch, device):
        self.engine, self.draw, self.stretch, self.on_gpu = engine, draw, stretch, device == "gpu"
        self.inputs = dict(vars(inputs))

    def load(self, name, result_file):
        """Load workload `name` and return its first call's seconds, or None if it is
        unsupported.
        """
        self.function = self.get_workload(name)
        if self.function is None:
            return None
        if self.on_gpu:
            args = gpu_inputs.arguments(name, self.draw)
        else:
            args = self.inputs[name](inputs.Draw(self.draw, self.stretch))
        self.args = self.tree_util.tree_map(self.to_device, args)
        start = time.perf_counter()
        result = self.call()
        first_call_seconds = time.perf_counter() - start
        np.savez(result_file, *map(self.to_numpy, self.tree_util.tree_leaves(result)))
        return first_call_seconds

    def measure(self, seconds):
        """Return the median seconds per call, over batches of calls that last at least 1 ms."""
        call, start = self.call, time.perf_counter()
        call()
        calls_per_batch = max(1, int(1e-3 / (time.perf_counter() - start)))
        times, end = [], time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            for _ in range(calls_per_batch):
                call()
            times.append((time.perf_counter() - start) / calls_per_batch)
        return statistics.median(times)


class JaxWorker(Worker):
    """The worker for JAX, and for pullback, which `pullback run` installs as `jax`."""

    to_numpy = staticmethod(np.asarray)

    def __init__(self, engine, draw, stretch, device):
        import jax
        import jax_cases
        import untouched_cases  # noqa: F401  It adds to the next.
        import wider_cases

        super().__init__(engine, draw, stretch, device)
        if ("jaxlib.xla_client" in sys.modules) != (engine == "jax"):
            sys.exit(f"`import jax` did not get {engine}.")
        self.jax, self.tree_util, self.cases = (
            jax,
            jax.tree_util,
            jax_cases.CASES | wider_cases.CASES,
        )
        self.inputs |= wider_cases.INPUTS
        self.device = jax.devices(device)[0]

    def get_workload(self, name):
        if self.on_gpu and name in gpu_inputs.MAPPED:
            return self.jax.jit(self.jax.vmap(self.cases[name], gpu_inputs.MAPPED[name]))
        return self.cases.get(name)

    def to_device(self, array):
        return self.jax.device_put(array, self.device)

    def call(self):
        # JAX runs one computation's results to completion together: waiting on one is enough.
        result = last = self.function(*self.args)
        while isinstance(last, (tuple, list)):
            last = last[-1]
        last.block_until_ready()
        return result

    def start_compiler(self):
        self.jax.jit(lambda x: x + 1)(np.zeros(1, np.float32)).block_until_ready()

    read_peak_bytes = staticmethod(read_peak_bytes)

    def measure_peak_flops(self):
        """Return the peak float32 FLOP/s on all cores."""
        from pullback.reports import measured_limits

        return measured_limits().peak


class TorchWorker(Worker):
    def __init__(self, engine, draw, stretch, device):
        import torch
        import torch_cases

        super().__init__(engine, draw, stretch, device)
        self.torch, self.tree_util, self.cases = torch, torch.utils._pytree, torch_cases.CASES
        torch.backends.cudnn.benchmark = True  # It then times cuDNN's algorithms, as JAX does.

    def get_workload(self, name):
        if self.engine == "torch" or name not in self.cases:
            return self.cases.get(name)
        # torch.compile unrolls the stencil's loop, and is still compiling after ten minutes.
        if name.startswith(("eager", "heat")):
            return None
        self.torch.compiler.reset()
        return self.torch.compile(self.cases[name], dynamic=False)

    def to_device(self, array):
        tensor = self.torch.from_numpy(array.astype(np.int64) if array.dtype == np.int32 else array)
        return tensor.cuda() if self.on_gpu else tensor

    def to_numpy(self, tensor):
        return tensor.detach().cpu().numpy()

    def call(self):
        result = self.function(*self.args)
        if self.on_gpu:
            self.torch.cuda.synchronize()
        return result


def main(engine, draw, stretch, device):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Keep the engine's own output out of the reply stream.
    worker_class = TorchWorker if engine.startswith("torch") else JaxWorker
    worker = worker_class(engine, int(draw), int(stretch), device)
    for line in sys.stdin:
        method_name, *args = json.loads(line)
        try:
            reply = {"value": getattr(worker, method_name)(*args)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"[:200]}
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
