"""Special functions, in `lax` and `scipy.special`."""

import numpy as np
import scipy.special as sc

from table.case import SPECIAL, case, floats, integers

REAL, POSITIVE, UNIT, ABOVE_ONE = (-3, 3), (0.2, 6), (0.05, 0.9), (1.5, 4)
# The range of each argument.
DOMAINS = {
    **dict.fromkeys(["erf", "erfc", "erfcx", "dawsn", "ndtr", "log_ndtr", "expit"], (REAL,)),
    **dict.fromkeys(["i0", "i0e", "i1", "i1e", "fresnel", "cosm1"], (REAL,)),
    **dict.fromkeys(["gamma", "gammaln", "loggamma", "gammasgn", "digamma"], (POSITIVE,)),
    **dict.fromkeys(["entr", "expi", "exp1", "spence", "sici"], (POSITIVE,)),
    **dict.fromkeys(["erfinv", "ndtri", "logit"], (UNIT,)),
    **dict.fromkeys(["gammainc", "gammaincc", "beta", "betaln", "poch"], (POSITIVE, POSITIVE)),
    **dict.fromkeys(["rel_entr", "kl_div", "xlogy", "xlog1py"], (POSITIVE, POSITIVE)),
    **dict.fromkeys(["boxcox", "boxcox1p"], (POSITIVE, (-1, 1))),
    **dict.fromkeys(["gammaincinv", "gammainccinv"], (POSITIVE, UNIT)),
    "betaincinv": (ABOVE_ONE, POSITIVE, UNIT),
    "erfcinv": ((0.05, 1.9),),
    "ndtri_exp": ((-6, -0.05),),
    "owens_t": (REAL, REAL),
    "zeta": (ABOVE_ONE, POSITIVE),
    "betainc": (POSITIVE, POSITIVE, UNIT),
    "hyp1f1": (REAL, POSITIVE, REAL),
    "hyp2f1": (REAL, UNIT, ABOVE_ONE, (-0.7, 0.7)),
}
LAX = {
    "lgamma": "gammaln", "digamma": "digamma", "zeta": "zeta", "igamma": "gammainc",
    "igammac": "gammaincc", "betainc": "betainc", "bessel_i0e": "i0e", "bessel_i1e": "i1e",
}  # fmt: skip
EDGE_CASE_FUNCTIONS = [
    "erf",
    "erfc",
    "erfinv",
    "erfcx",
    "ndtr",
    "ndtri",
    "expit",
    "logit",
    "entr",
    "i0e",
]
EDGES = np.float32([0, 1, -1, 0.5, np.nan])
INFINITIES, SHAPES = np.float32([np.inf, -np.inf]), np.float32([[0], [-1], [2], [np.inf], [np.nan]])
BESSEL = {"jn": sc.jv, "yn": sc.yv, "iv": sc.iv, "kn": sc.kv}


def sample_arguments(name):
    return [floats(7, low=a, high=b, seed=i) for i, (a, b) in enumerate(DOMAINS[name])]


def special_case(name, *args, **options):
    return case(f"scipy.special.{name}", *args, **options)


def compute_bessel_orders(z, v):
    return sc.jv(np.arange(v + 1)[:, None], z)


A, X = sample_arguments("gammainc")
Z = floats(5, dtype=np.complex64)
CASES = [
    *(special_case(name, *sample_arguments(name)) for name in DOMAINS),
    *(case(f"lax.{n}", *sample_arguments(name), oracle=getattr(sc, name))
      for n, name in LAX.items()),
    *(special_case(name, SPECIAL, smooth=False) for name in EDGE_CASE_FUNCTIONS),
    *(
        special_case(name, EDGES[:, None], EDGES, smooth=False)
        for name in ["xlogy", "xlog1py", "rel_entr", "kl_div", "boxcox"]
    ),
    *(special_case(name, np.float32([-0.4, -2.6])) for name in ["gamma", "gammaln", "digamma"]),
    *(special_case(name, Z) for name in ["gamma", "loggamma", "wofz", "erfcx"]),
    *(special_case(name, floats(0, 2)) for name in ["gammaln", "expi"]),
    *(special_case(name, floats(2, 3), axis=None) for name in ["softmax", "log_softmax"]),
    special_case("gammaln", integers(5, low=1)),
    special_case("gammaln", floats(5, low=0.1, dtype=np.float16), smooth=False),
    special_case("wofz", floats(5)),
    special_case("erfcx", np.float32([11, 13, 500])),
    special_case("log_ndtr", np.float32([-200, -20, 0, 30])),
    special_case("i0", np.float32([0])),
    special_case("spence", np.float32([0.99, 1.0]), smooth=False),
    special_case("beta", np.float32([-0.4, -1.3, 2]), np.float32([2, -0.4, -0.5])),
    special_case("betaln", np.float32([1e-3, 2, 7, 300]), np.float32([[5], [9], [1e6]]),
                 smooth=False),
    special_case("betaln", np.float32([0, 0, 2]), np.float32([0, 2, np.inf]), smooth=False),
    special_case("comb", np.float32([1e20]), 1, smooth=False),
    special_case("boxcox", X, np.float32([[0], [1e-3]])),
    *(special_case("polygamma", n, X + 1) for n in [0, 1, 2, integers(7, low=0, high=4)]),
    special_case("expn", integers(7, low=0, high=4), X),
    special_case("multigammaln", X + 2, 3),
    special_case("factorial", integers(9)),
    special_case("comb", integers(9, low=-1, high=30), integers(9, low=-1, high=8)),
    special_case("comb", X + 6, A),
    special_case("comb", np.int32([5, 2, 0, 0]), np.int32([2, 3, 0, 1]), repetition=True),
    special_case("bernoulli", 12),
    *(special_case(f, n, X, oracle=g) for f, g in BESSEL.items() for n in (2, 0, -3)),
    *(special_case(f, 1, Z, oracle=g) for f, g in BESSEL.items()),
    *(special_case(f, 1, np.append(EDGES, INFINITIES), oracle="jax", smooth=False) for f in BESSEL),
    special_case("jn", 1, X.astype(np.float16), smooth=False),
    *(special_case(f, 1, np.float32([0, -1])) for f in ["jn", "iv"]),
    *(special_case(name, SPECIAL, smooth=False) for name in ["erfcinv", "ndtri_exp"]),
    special_case("ndtri_exp", np.float32([-30, -700, -800])),
    *(
        special_case(name, *shapes, EDGES, oracle="jax", smooth=False)
        for name, shapes in [("gammaincinv", [SHAPES]), ("gammainccinv", [SHAPES]),
                             ("betaincinv", [SHAPES, 2.0])]
    ),
    special_case("bessel_jn", X, v=3, oracle=compute_bessel_orders),
    special_case(
        "sph_harm_y", np.int32([0, 1, 2, 3, 3]), np.int32([0, -1, 2, 1, -2]), floats(5), floats(5),
        n_max=3, oracle=lambda *args, n_max: sc.sph_harm_y(*args),
    ),
    case("lax.polygamma", 2.0, X + 1, oracle=sc.polygamma),
    case("lax.igamma_grad_a", A, X),
    case("lax.random_gamma_grad", A, X),
]  # fmt: skip

TESTED_ELSEWHERE = dict.fromkeys(
    ["lax.ragged_all_to_all", "scipy.special.lpmn", "scipy.special.lpmn_values"],
    "test_jax_names.py",
)
