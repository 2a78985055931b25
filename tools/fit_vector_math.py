"""Fit the polynomials of the compiled elementary functions. Requires mpmath.

    python tools/fit_vector_math.py > src/pullback/loops/vmath/coefficients.py

Each polynomial interpolates at Chebyshev nodes, with the fewest terms that meet its tolerance.
"""

import textwrap

import mpmath as mp
import numpy as np

mp.mp.dps = 50
ERF_ENDS = {32: 3.9375, 64: 5.9375}
ERFC_ENDS = {32: 10.25, 64: 27.5}


def make_odd_remainder(f):
    """Return the function P such that f(x) = x + x^3 P(x^2)."""
    return lambda z: (f(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def compute_scaled_erfc(t):
    x = 3 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x) - 1


def compute_erfinv_ratio(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def list_fit_targets(bits):
    """Yield (name, description, function, interval, tolerance in epsilons) for width `bits`."""
    half, end = (ERF_ENDS[bits] - 1) / 2, ERFC_ENDS[bits]
    yield (
        "EXP", "exp(x) = 1 + x + x^2 P(x), for |x| <= log(2) / 2.",
        lambda x: mp.hyp1f1(1, 3, x) / 2, (-mp.log(2) / 2, mp.log(2) / 2), 0.7,
    )  # fmt: skip
    yield (
        "ATAN",
        "atan(x) = x + x^3 P(x^2), for |x| <= 1.",
        make_odd_remainder(mp.atan),
        (0, 1),
        0.2,
    )
    yield (
        "ASIN",
        "asin(x) = x + x^3 P(x^2), for |x| <= 1/2.",
        make_odd_remainder(mp.asin),
        (0, 0.25),
        0.7,
    )
    yield (
        "ERF", "erf(x) = x + x P(x^2), for |x| <= 1.",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, (0, 1), 0.1,
    )  # fmt: skip
    yield (
        "ERF_TAIL", "erf(x) = 1 - P(x - (1 + ERF_END) / 2), for x from 1 to ERF_END.",
        lambda t: mp.erfc(t + 1 + half), (-half, half), 0.2,
    )  # fmt: skip
    yield (
        "ERFC", "erfc(x) exp(x^2) (1 + 2x) = 1 + P((x - 3) / (x + 3)), for x from 1/2 to ERFC_END.",
        compute_scaled_erfc, (-2.5 / 3.5, (end - 3) / (end + 3)), 0.15,
    )  # fmt: skip
    if bits == 64:
        yield (
            "ERFINV", "erfinv(x) = x P(w - 3.125), for w = -log(1 - x^2) up to 6.25.",
            lambda t: compute_erfinv_ratio(t + 3.125), (-3.125, 3.125), 0.2,
        )  # fmt: skip
        yield (
            "ERFINV_TAIL", "erfinv(x) = x (r + P(1 / r - 0.28)), for r = sqrt(w) from 2.5 to 6.01.",
            lambda t: compute_erfinv_ratio((t + 0.28) ** -2) - 1 / (t + 0.28),
            (1 / 6.01 - 0.28, 0.12), 0.5,
        )  # fmt: skip


def fit_polynomial(f, interval, tolerance):
    for term_count in range(3, 50):
        coefficients, error = mp.chebyfit(
            f, [interval[0] + mp.mpf(10) ** -25, interval[1]], term_count, True
        )
        if error < tolerance:
            return coefficients[::-1]
    raise ValueError(f"No polynomial of under 50 terms meets {tolerance=} on {interval=}.")


def main():
    lines = [
        '"""Polynomial approximations. Written by tools/fit_vector_math.py: do not edit.\n',
        "Each maps the bits of a float to the coefficients of P, which start with the constant.",
        '"""\n',
        f"ERF_END = {ERF_ENDS}",
        '"""Beyond this, erf rounds to 1."""',
        f"ERFC_END = {ERFC_ENDS}",
        '"""Beyond this, erfc rounds to 0."""\n',
        "# fmt: off",
    ]
    targets = {
        d: {target[0]: target for target in list_fit_targets(np.finfo(d).bits)}
        for d in (np.float32, np.float64)
    }
    for name, description, *_ in targets[np.float64].values():
        lines += [f"# {description}", f"{name} = {{"]
        for dtype in [d for d in targets if name in targets[d]]:
            info, (*_, f, interval, tolerance) = np.finfo(dtype), targets[dtype][name]
            literals = [
                str(dtype(c)) for c in fit_polynomial(f, interval, tolerance * float(info.eps))
            ]
            text = f"{info.bits}: [{', '.join(literals)}],"
            lines += textwrap.wrap(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 9)
        lines.append("}")
    print(*lines, "# fmt: on", sep="\n")


if __name__ == "__main__":
    main()
