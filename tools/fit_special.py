"""Fit the rational approximations of the special functions. Requires mpmath.

    python tools/fit_special.py > src/pullback/primitives/coefficients.py

Dividing out a function's zeros, poles and growth leaves a smooth target on a finite interval. Each
target gets the lowest degree whose relative error is below the rounding error.
"""

import decimal
import textwrap

import mpmath as mp
import numpy as np

mp.mp.dps = 100
decimal.getcontext().prec = 200  # The normal equations square the condition number.
TARGETS = []


def register_target(low, high, passes=2):
    """Return a decorator that registers a function to fit on `[low, high]`.

    A denominator that spans many orders of magnitude needs more `passes` to converge.
    """
    return lambda f: TARGETS.append((f, low, high, passes))


@register_target(0, 7)
def lgamma_middle(t):
    """lgamma(1 + t) / (t (t - 1)), for t in [0, 7]."""
    return mp.loggamma(1 + t) / (t * (t - 1))


@register_target(0, 1 / 64)
def stirling(t):
    """x (lgamma(x) - Stirling's formula), for t = 1 / x^2 and x >= 8."""
    x = 1 / mp.sqrt(t)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


@register_target(0, 1 / 4)
def sinc(t):
    """sin(pi x) / (pi x), for t = x^2 and |x| <= 1/2."""
    return mp.sincpi(mp.sqrt(t))


@register_target(0, 1)
def digamma(t):
    """x (log(x) - digamma(x)), for t = 1 / x and x >= 1."""
    return (-mp.log(t) - mp.digamma(1 / t)) / t


@register_target(0, 1)
def trigamma(t):
    """x trigamma(x), for t = 1 / x and x >= 1."""
    return mp.psi(1, 1 / t) / t


@register_target(0, 1)
def erfcx(t):
    """(x + 1) erfcx(x), for t = 1 / (x + 1) and x >= 0."""
    x = 1 / t - 1
    return (x + 1) * mp.erfc(x) * mp.exp(x * x)


@register_target(0, 1)
def i0e(t):
    """(x + 1)^(1/2) i0e(x), for t = 1 / (x + 1) and x >= 0."""
    x = 1 / t - 1
    return mp.sqrt(x + 1) * mp.besseli(0, x) * mp.exp(-x)


@register_target(0, 1)
def i1e(t):
    """(x + 1)^(3/2) i1e(x) / x, for t = 1 / (x + 1) and x >= 0."""
    x = 1 / t - 1
    return (x + 1) ** 1.5 * mp.besseli(1, x) * mp.exp(-x) / x


@register_target(0, 3 / 16)
def ndtri_middle(t):
    """ndtri(p) / (p - 1/2), for t = p (1 - p) - 1/16 >= 0."""
    offset = mp.sqrt(mp.mpf(3) / 16 - t)
    return mp.sqrt(2) * mp.erfinv(2 * offset) / offset


@register_target(0, 26)
def ndtri_tail(t):
    """-ndtri(p) / (t + 1.5), for t + 1.5 = sqrt(-log(p)) and 5e-324 <= p <= 0.1."""
    root = t + 1.5
    return mp.findroot(lambda x: mp.log(mp.ncdf(-x)) + root**2, root) / root


@register_target(0, 1)
def factorial(t):
    """x! exp(x) / (x + 1)^(x + 1/2), for t = 1 / (x + 1) and x >= 0."""
    x = 1 / t - 1
    return mp.factorial(x) * mp.exp(x) * t ** (x + 0.5)


def dawson(x):
    return mp.sqrt(mp.pi) / 2 * mp.exp(-x * x) * mp.erfi(x)


@register_target(0, 49, passes=4)
def dawson_near(t):
    """dawsn(x) / x, for t = x^2 and |x| <= 7."""
    return dawson(mp.sqrt(t)) / mp.sqrt(t)


@register_target(0, 1 / 49)
def dawson_far(t):
    """x dawsn(x), for t = 1 / x^2 and |x| >= 7."""
    return dawson(1 / mp.sqrt(t)) / mp.sqrt(t)


@register_target(0, 1.5**4)
def fresnel_s(t):
    """S(x) / x^3, for t = x^4 and |x| <= 1.5."""
    return mp.fresnels(t**0.25) / t**0.75


@register_target(0, 1.5**4)
def fresnel_c(t):
    """C(x) / x, for t = x^4 and |x| <= 1.5."""
    return mp.fresnelc(t**0.25) / t**0.25


def compute_fresnel_amplitude(x):
    """g + i f, of DLMF 7.5.10."""
    return (0.5 + 0.5j - mp.mpc(mp.fresnelc(x), mp.fresnels(x))) * mp.expjpi(-x * x / 2)


@register_target(0, 1.5**-4)
def fresnel_f(t):
    """x f(x), for t = 1 / x^4 and x >= 1.5."""
    return compute_fresnel_amplitude(t**-0.25).imag / t**0.25


@register_target(0, 1.5**-4)
def fresnel_g(t):
    """x^3 g(x), for t = 1 / x^4 and x >= 1.5."""
    return compute_fresnel_amplitude(t**-0.25).real / t**0.75


@register_target(0, 16)
def si(t):
    """Si(x) / x, for t = x^2 and |x| <= 4."""
    return mp.si(mp.sqrt(t)) / mp.sqrt(t)


@register_target(0, 16)
def ci(t):
    """(Ci(x) - log(x) - Euler's constant) / x^2, for t = x^2 and x <= 4."""
    return (mp.ci(mp.sqrt(t)) - mp.log(t) / 2 - mp.euler) / t


def compute_sici_amplitude(x):
    """g + i f, of DLMF 6.2.17 and 6.2.18."""
    return mp.mpc(-mp.ci(x), mp.pi / 2 - mp.si(x)) * mp.expj(-x)


@register_target(0, 1 / 16)
def sici_f(t):
    """x f(x), for t = 1 / x^2 and x >= 4."""
    return compute_sici_amplitude(1 / mp.sqrt(t)).imag / mp.sqrt(t)


@register_target(0, 1 / 16)
def sici_g(t):
    """x^2 g(x), for t = 1 / x^2 and x >= 4."""
    return compute_sici_amplitude(1 / mp.sqrt(t)).real / t


@register_target(0, 1)
def exp1_near(t):
    """(exp1(t) + log(t) + Euler's constant) / t, for t in [0, 1]."""
    return (mp.e1(t) + mp.log(t) + mp.euler) / t


@register_target(0, 1)
def exp1_far(t):
    """x exp(x) exp1(x), for t = 1 / x and x >= 1."""
    return mp.exp(1 / t) * mp.e1(1 / t) / t


@register_target(0, 50, passes=4)
def expi_near(t):
    """exp(-t) (expi(t) - log(t) - Euler's constant) / t, for t in [0, 50]."""
    return mp.exp(-t) * (mp.ei(t) - mp.log(t) - mp.euler) / t


@register_target(0, 1 / 50)
def expi_far(t):
    """x exp(-x) expi(x), for t = 1 / x and x >= 50."""
    return mp.exp(-1 / t) * mp.ei(1 / t) / t


@register_target(0, 0.7)
def dilogarithm(t):
    """spence(exp(-t)) / t, for t in [0, log(2)]."""
    return mp.polylog(2, -mp.expm1(-t)) / t


def solve_positive_definite(matrix, rhs):
    """Solve the positive definite system `matrix @ x = rhs` by Gauss-Jordan elimination."""
    rows = np.column_stack([matrix, rhs])
    for k in range(len(rows)):
        pivot = rows[k] / rows[k, k]
        rows -= np.outer(rows[:, k], pivot)
        rows[k] = pivot
    return rows[:, -1]


def fit_rational(points, values, degree, passes):
    """Return (error, numerator, denominator), by iteratively reweighted least squares."""
    powers = np.column_stack([points**k for k in range(degree + 1)])
    terms, denominator_values = np.hstack([powers / values[:, None], -powers[:, 1:]]), powers[:, 0]
    for _ in range(passes):
        rows = terms / denominator_values[:, None]
        solution = solve_positive_definite(rows.T @ rows, rows.T @ (1 / denominator_values))
        numerator, denominator = solution[: degree + 1], [1, *solution[degree + 1 :]]
        denominator_values = powers @ denominator
    errors = abs(powers @ numerator / (values * denominator_values) - 1)
    return (
        max(errors) if min(denominator_values) > 0 else np.inf,
        numerator[::-1],
        denominator[::-1],
    )


def compute_gauss_legendre(count):
    """Return the positive nodes and weights of the Gauss-Legendre rule of `2 * count` points."""
    n, guesses = 2 * count, np.polynomial.legendre.leggauss(2 * count)[0][count:]
    nodes = [mp.findroot(lambda x: mp.legendre(n, x), (x, x + 1e-9)) for x in guesses]
    return nodes, [2 * (1 - x * x) / (n * mp.legendre(n - 1, x)) ** 2 for x in nodes]


def to_decimals(numbers):
    return np.array([decimal.Decimal(str(x)) for x in numbers])


def print_wrapped(text):
    print(textwrap.fill(text, 100, subsequent_indent=" " * 9))


def print_pair(itemsize, *pair):
    digits = {4: 9, 8: 17}[itemsize]
    first, second = ([float(f"{c:.{digits}g}") for c in to_decimals(part)] for part in pair)
    print_wrapped(f"    {itemsize}: ({first},")
    print_wrapped(f"        {second}),")


def main():
    print('"""Rational approximations. Written by tools/fit_special.py: do not edit.\n')
    print("Each maps a float's itemsize to (numerator, denominator), highest power first.")
    print('"""\n\n# fmt: off')
    for f, low, high, passes in TARGETS:
        chebyshev = [(1 + mp.cospi(mp.mpf(2 * k + 1) / 200)) / 2 for k in range(100)]
        points = [low + (high - low) * fraction for fraction in chebyshev]
        points, values, degree = to_decimals(points), to_decimals(map(f, points)), 1
        print(f"# {f.__doc__}\n{f.__name__.upper()} = {{")
        for itemsize, tolerance in (4, 6e-8), (8, 1.1e-16):
            while (result := fit_rational(points, values, degree, passes))[0] > tolerance:
                degree += 1
            print_pair(itemsize, *result[1:])
        print("}", flush=True)
    print("# Gauss-Legendre (nodes, weights) that integrate an even function from 0 to 1.")
    print("GAUSS_LEGENDRE = {")
    for itemsize, count in (4, 9), (8, 20):
        print_pair(itemsize, *compute_gauss_legendre(count))
    print("}\n# The Bernoulli numbers B_2, B_4, B_6...")
    print_wrapped(f"BERNOULLI = {[float(mp.bernoulli(2 * k)) for k in range(1, 12)]}")
    print("# fmt: on")


if __name__ == "__main__":
    main()
