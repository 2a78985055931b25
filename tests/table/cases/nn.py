"""Activations, softmax and attention. The oracle is NumPy where the formula is a line."""

import ml_dtypes
import numpy as np
import scipy.special as sc

from table.case import SPECIAL, booleans, case, floats, integers

softplus = lambda x: np.logaddexp(x, 0)
hard_sigmoid = lambda x: np.clip(x + 3, 0, 6) / 6
elu = lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x))
clamp_below = lambda x: np.maximum(x, -1000)  # So that x * gate(x) has its limit at -inf.
ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.where(x >= 0, x, 0.01 * x),
    "elu": elu,
    "celu": elu,
    "selu": lambda x: 1.05070098 * elu(x, 1.67326324),
    "gelu": lambda x: (
        clamp_below(x) / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    ),
    "sigmoid": sc.expit,
    "silu": lambda x: clamp_below(x) * sc.expit(x),
    "softplus": softplus,
    "log_sigmoid": sc.log_expit,
    "mish": lambda x: clamp_below(x) * np.tanh(softplus(x)),
    "soft_sign": lambda x: np.sign(x) / (1 + 1 / abs(x)),
    "squareplus": lambda x: np.where(x < 0, 2 / (np.hypot(x, 2) - x), (x + np.hypot(x, 2)) / 2),
    "sparse_plus": lambda x: np.where(x >= 1, x, (x.clip(-1) + 1) ** 2 / 4),
    "sparse_sigmoid": lambda x: np.clip(x + 1, 0, 2) / 2,
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "hard_sigmoid": hard_sigmoid,
    "hard_silu": lambda x: clamp_below(x) * hard_sigmoid(x),
    "tanh": np.tanh,
}


def make_masked_oracle(f):
    return lambda x, where: np.where(where, f(np.where(where, x, -np.inf), -1), f([0, -np.inf])[1])


def attention_case(*extra, heads=4, batch=(2,), **options):
    key, value = (floats(*batch, 5, 2, 3, seed=seed) for seed in (1, 2))
    return case(
        "nn.dot_product_attention", floats(*batch, 4, heads, 3), key, value, *extra, **options
    )


X, MASK = floats(3, 4), np.bool_([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]])
EXTREME = np.float32([[1e30, 0], [-np.inf, -np.inf], [np.inf, 1], [np.nan, 1], [-np.inf, 2]])
HALF = floats(2, 300, dtype=ml_dtypes.bfloat16)
log1mexp = lambda x: np.log(-np.expm1(-x))
softmax = lambda x, axis=-1: sc.softmax(x, axis)
log_softmax = lambda x, axis=-1: sc.log_softmax(x, axis)

CASES = [
    *(case(f"nn.{n}", floats(19, low=-8, high=8), oracle=f) for n, f in ACTIVATIONS.items()),
    *(case(f"nn.{n}", SPECIAL, oracle=f, smooth=False) for n, f in ACTIVATIONS.items()),
    *(case(f"nn.{n}", integers(5), oracle=ACTIVATIONS[n]) for n in ["relu", "elu", "hard_tanh"]),
    *(case(f"nn.{n}", HALF[0], smooth=False) for n in ["relu", "gelu", "softplus"]),
    case("nn.relu", floats(0, 3), oracle=ACTIVATIONS["relu"]),
    case("nn.gelu", X, False, oracle=lambda x, _: x * sc.ndtr(x)),
    case("nn.leaky_relu", X, floats(4), oracle=lambda x, slope: np.where(x > 0, x, slope * x)),
    case("nn.elu", X, floats(4), oracle=elu),
    case("nn.celu", X, floats(4, low=1), oracle=lambda x, a: a * elu(x / a)),
    case("nn.glu", X, oracle=lambda x: x[:, :2] * sc.expit(x[:, 2:])),
    case("nn.log1mexp", floats(9, low=0.1), oracle=log1mexp),
    case("nn.log1mexp", SPECIAL, oracle=log1mexp, smooth=False),
    *(
        each
        for name, f in [("nn.softmax", softmax), ("nn.log_softmax", log_softmax)]
        for each in [
            case(name, X, oracle=f),
            case(name, floats(2, 3, 4), (2, 0), oracle=f),
            case(name, integers(5), None, oracle=f),
            case(name, X, where=MASK, oracle=make_masked_oracle(f), smooth=f is softmax),
            case(name, EXTREME, smooth=False),
            case(name, floats(2, 0)),
            case(name, HALF, smooth=False),
        ]
    ),
    case("nn.softmax", floats(513, 512), oracle=softmax, smooth=False),  # Compiled even eagerly.
    case("nn.logsumexp", X, oracle=sc.logsumexp),
    case("nn.logsumexp", X, 1, floats(4, low=0), True, oracle=sc.logsumexp),
    case("nn.logsumexp", X, 0, floats(3, 1), return_sign=True, oracle=sc.logsumexp),
    case("nn.logsumexp", floats(2, 3, dtype=np.complex64), -1),
    case("nn.logsumexp", floats(2, 3, dtype=np.complex64), -1, return_sign=True),
    case("nn.logsumexp", X, -1, where=MASK, smooth=False),
    case("nn.logsumexp", EXTREME, 1, return_sign=True, smooth=False),
    case("nn.logsumexp", EXTREME, 1, np.float32([0, 1]), smooth=False),
    case("nn.logsumexp", floats(2, 0), 1, smooth=False),
    case("nn.logmeanexp", X, oracle=lambda x: np.log(np.exp(x).mean())),
    case("nn.logmeanexp", X, 0, MASK, True),
    case("nn.standardize", X),
    case("nn.standardize", X, 0, where=~np.eye(3, 4, dtype=bool), algorithm="stable"),
    case("nn.standardize", X, (0, 1), floats(4), floats(4, low=1), 0.1),
    case("nn.one_hot", integers(2, 3, low=-1, high=6), 4),
    case("nn.one_hot", np.uint8([0, 255]), 300, dtype=bool, axis=0,
        oracle=lambda x, n, **_: np.arange(n)[:, None] == x),  # In JAX, 256 wraps to 0.
    case("nn.one_hot", integers(0), 3),
    attention_case(),
    attention_case(heads=2, batch=(), is_causal=True, scale=0.3, return_residual=True,
                   smooth=False),
    attention_case(floats(4, 4, 5), booleans(2, 1, 4, 5), local_window_size=(1, 2)),
    attention_case(query_seq_lengths=np.int32([2, 4]), key_value_seq_lengths=np.int32([5, 3])),
    case(
        "nn.scaled_matmul", floats(1, 2, 4), floats(1, 3, 4), floats(1, 2, 2), floats(1, 3, 1),
        oracle=lambda a, b, s, t: (a * s.repeat(2, 2)) @ (b * t).mT,
        like_jax=False,  # JAX has it only for GPUs.
    ),
    case("nn.scaled_dot_general", floats(1, 2, 4), floats(1, 3, 4), (((2,), (2,)), ((0,), (0,)))),
]  # fmt: skip

TESTED_ELSEWHERE = {"nn.get_scaled_dot_general_config": "test_block_scaling.py"}
