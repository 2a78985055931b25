"""Loops and branches. Their properties and errors are in test_control_flow.py."""

import numpy as np

from table.case import SPECIAL, case, floats, integers


def scan_step(total, x):
    return total * 0.5 + x * total, total - x


def compose_affine(first, second):
    return first[0] * second[0], second[0] * first[1] + second[1]


def scale_and_shift(x):
    return x * 1.25 + 0.125


CASES = [
    case("lax.scan", scan_step, floats(3), floats(5, 3)),
    case("lax.scan", scan_step, floats(), floats(4), reverse=True, unroll=2, _split_transpose=True),
    case("lax.scan", scan_step, floats(3), floats(0, 3)),
    case("lax.scan", lambda c, x: (c, -x), None, SPECIAL, smooth=False),
    case("lax.while_loop", lambda x: x.sum() < 9, scale_and_shift, floats(3, low=0.5)),
    case("lax.while_loop", lambda x: x.sum() > 9, scale_and_shift, floats(0)),
    case("lax.nd_loop", (2, 3), lambda i, j, x: x * (i - 0.5) + j * x[::-1], floats(3)),
    case("lax.fori_loop", 1, 4, lambda i, x: x * x / i, floats(3)),
    case("lax.fori_loop", np.array(1, np.int32), 4, lambda i, x: x * x / i, floats(3)),
    case("lax.cond", np.array(True), scale_and_shift, lambda x: x * x, floats(3)),
    case("lax.cond", np.array(np.nan, np.float32), scale_and_shift, abs, SPECIAL, smooth=False),
    case("lax.switch", np.array(7, np.int32), [abs, scale_and_shift, lambda x: x * x], floats(3)),
    case("lax.map", lambda x: x * x.sum(), floats(5, 2)),
    case("lax.map", lambda x: x * x.sum(), floats(5, 2), batch_size=2),
    case("lax.map", scale_and_shift, floats(0, 2), batch_size=2),
    case("lax.associative_scan", compose_affine, (floats(2, 7), floats(2, 7, seed=1)), axis=-1),
    case("lax.associative_scan", compose_affine, (integers(6), integers(6, seed=1)), reverse=True),
    case("lax.associative_scan", compose_affine, (floats(0), floats(0))),
    case("lax.platform_dependent", floats(3), cpu=scale_and_shift, default=abs),
]
