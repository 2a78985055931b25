"""Special functions, with one module per family.

Eager calls on small arrays nearly all use SciPy. Most functions also have a formula without
branches or loops, which the compiler vectorizes. The rest are expanded by the rules in
`compiler/rewrites/special`, or call back to SciPy.
"""

from pullback.primitives.special.base import fused
from pullback.primitives.special.bessel import (
    BesselOrders,
    bessel_i0,
    bessel_i0e,
    bessel_i1,
    bessel_i1e,
    iv,
    jn,
    jv,
    kn,
    yn,
)
from pullback.primitives.special.elementary import cosm1, cospi, exp2m1, log2p1, sinpi, tanpi
from pullback.primitives.special.entropy import (
    boxcox,
    boxcox1p,
    entr,
    kl_div,
    logit,
    rel_entr,
    xlog1py,
    xlogy,
)
from pullback.primitives.special.faddeeva import dawsn, wofz
from pullback.primitives.special.gammas import (
    LOG_ROOT_TAU,
    betaln,
    complex_digamma,
    complex_loggamma,
    digamma,
    gamma,
    gammasgn,
    lgamma,
    poch,
    polygamma,
    trigamma,
    zeta,
)
from pullback.primitives.special.hypergeometric import hyp1f1, hyp2f1, sph_legendre
from pullback.primitives.special.incomplete import (
    betainc,
    betainc_inv,
    gamma_quantile_slope,
    igamma,
    igamma_grad_a,
    igamma_inv,
    igammac,
    igammac_inv,
)
from pullback.primitives.special.integrals import (
    ci,
    exp1,
    expi,
    expn,
    fresnel_c,
    fresnel_s,
    si,
    spence,
)
from pullback.primitives.special.normal import (
    erfc_inv,
    erfcx,
    log_ndtr,
    ndtr,
    ndtri,
    ndtri_exp,
    owens_t,
)

__all__ = [
    "LOG_ROOT_TAU", "BesselOrders", "bessel_i0", "bessel_i0e", "bessel_i1", "bessel_i1e", "betainc",
    "betainc_inv", "betaln", "boxcox", "boxcox1p", "ci", "complex_digamma", "complex_loggamma",
    "cosm1", "cospi", "dawsn", "digamma", "entr", "erfc_inv", "erfcx", "exp1", "exp2m1", "expi",
    "expn", "fresnel_c", "fresnel_s", "fused", "gamma", "gamma_quantile_slope", "gammasgn",
    "hyp1f1", "hyp2f1", "igamma", "igamma_grad_a", "igamma_inv", "igammac", "igammac_inv", "iv",
    "jn", "jv", "kl_div", "kn", "lgamma", "log2p1", "log_ndtr", "logit", "ndtr", "ndtri",
    "ndtri_exp", "owens_t", "poch", "polygamma", "rel_entr", "si", "sinpi", "spence",
    "sph_legendre", "tanpi", "trigamma", "wofz", "xlog1py", "xlogy", "yn", "zeta",
]  # fmt: skip
