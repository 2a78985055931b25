"""Execution outside `jit`.

The policy: run on NumPy until compilation is amortized, and never let the call count change a
result. Whether an operation is rounded by NumPy or by compiled code therefore depends only on the
function called and its operand types. The routes that depend on the call count (3, 4 and 6) are
bit-exact.

1. A primitive on small operands runs on NumPy (`rules` decides, `dispatch` runs it).
2. Any other primitive is compiled by itself (`dispatch`).
3. A library function that is called repeatedly with the same types is traced, and its graph runs
   as generated NumPy code (`trace_cache`, `numpy_codegen`).
4. The bit-exact parts of such a graph are compiled once their NumPy time equals the estimated
   compile time (`tiering`).
5. A library function on large arrays is compiled as one program, from its first call (`fusion`).
6. `grad` and `GradientTape` record one step for each such graph (`interpreters.linear_tape`). The
   transpose of a block of steps that recurs is a cached graph, which takes routes 3 and 4
   (`interpreters.transpose_cache`).

The CPU seconds of whole programs, with all routes and with one disabled, on one thread and without
the disk cache (the minimum of up to three runs, which differed by up to 55%):

    route  program                                                    all   without
    1      examples/programs/notebook.py                              0.44  2.8
    2      200 rounds of std, gelu and softmax on f32[1024,1024]      1.2   5.9 (also without 5)
    3      20,000 calls of the benchmark eager_ops                    0.41  2.6 (also without 4)
    3      1,500 SGD steps on the model of the benchmark eager_grad   1.7   3.7
    4      200,000 calls of eager_ops                                 3.8   5.3
    4      3,000 Metropolis steps in 8 dimensions                     0.80  0.97
    5      40 Monte Carlo steps on 2**20 paths                        0.81  1.1
    6      the same 1,500 SGD steps                                   1.7   3.4

Route 4 costs those SGD steps up to 25%. Routes 3, 4 and 6 gain nothing in the notebook, which
repeats few calls.
"""

from pullback.core import hooks
from pullback.eager import dispatch, tiering

hooks.get_runner = dispatch.get_runner
hooks.is_host_scalar_operation = dispatch.is_host_scalar_operation
hooks.make_graph_function = tiering.make_tiered_function
