"""Expand FFTs into `Butterflies` passes, so that they can be tiled and run in compiled loops."""

import functools
import math
from collections.abc import Callable

import numpy as np

from pullback.backends.cpu import tuning
from pullback.compiler.rewrites.driver import Rules
from pullback.core import dtypes
from pullback.core.array import Array, Values
from pullback.core.dtypes import DType
from pullback.core.staging import Constant
from pullback.core.tuples import replace_item
from pullback.primitives.arithmetic import conj
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import apply_by_parts, convert, imag, make_complex, real, where
from pullback.primitives.fft_pass import Butterflies
from pullback.primitives.fourier import Fourier
from pullback.primitives.shapes import iota, move_axis, reshape, zeros
from pullback.primitives.slices import concatenate, interleave, pad_to_ranges, reverse, take_range

rules = Rules()


@rules.register(Fourier)
def expand_fft(op: Fourier, x: Array) -> Array:
    """Transform one axis at a time. The real axis is first in `rfft` and last in `irfft`."""
    if not math.prod(op.lengths) * x.size:
        return zeros(op.abstract_eval(x.aval))
    inverse = op.kind.startswith("i")
    transforms: list[Callable[[Array, int], Array]] = [
        _compute_ifft if inverse else _compute_fft
    ] * len(op.axes)
    if op.kind.endswith("rfft"):
        transforms[-1] = _compute_irfft if inverse else _compute_rfft
    steps = list(zip(transforms, op.axes, op.lengths))
    power = 0.5 if op.norm == "ortho" else int(inverse == (op.norm == "backward"))
    for transform, axis, n in steps if inverse else reversed(steps):
        outer_size, inner_size = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        y = transform(reshape(x, (outer_size, x.shape[axis], inner_size)), n)
        # Normalizing each axis in turn, as NumPy does, keeps the next one from overflowing.
        x = _scale_values(reshape(y, replace_item(x.shape, axis, y.shape[1])), n**-power)
    return x


def _scale_values(x: Array, factor: float) -> Array:
    return apply_by_parts(lambda part: part * factor)(x) if x.dtype.kind == "c" else x * factor


# These functions compute unnormalized transforms of length `n` along axis 1 of a rank-3 array.


def _compute_fft(z: Array, n: int, count: int | None = None) -> Array:
    """Return the first `count` frequencies (default: all) of `z`, zero-padded to length `n`."""
    radices = _choose_radices(n)
    smooth_length = math.prod(radix for radix in radices if radix <= tuning.MAX_DENSE_FFT_RADIX)
    if smooth_length < min(n, tuning.MIN_BLUESTEIN_PASS_COLUMNS):
        return _compute_bluestein_fft(z, n, count or n)
    z = pad_to_ranges(z, map(range, z.shape), replace_item(z.shape, 1, n))
    outer_size, re, im, dtype = z.shape[0], real(z), imag(z), dtypes.to_real(z.dtype)
    for radix in radices:
        n //= radix
        shape = outer_size, radix, n, z.size // (outer_size * radix * n)
        twiddles = [_make_twiddles(radix, n, dtype)] if n > 1 else []
        apply_pass = _apply_unrolled_pass if radix in tuning.FFT_RADICES else _apply_prime_pass
        re, im = apply_pass(reshape(re, shape), reshape(im, shape), *twiddles)
    y = make_complex(reshape(re, z.shape), reshape(im, z.shape))
    return take_range(y, 1, range(count or z.shape[1]))


def _apply_unrolled_pass(re: Array, im: Array, *twiddles: Array) -> tuple[Array, Array]:
    parts = Butterflies()(re, im, *twiddles)
    return take_range(parts, 1, range(1)), take_range(parts, 1, range(1, 2))


def _apply_prime_pass(re: Array, im: Array, *twiddles: Array) -> tuple[Array, Array]:
    """Compute the two parts of `Butterflies` for a prime radix that is too large to unroll."""
    shape = outer_size, radix, rest, after = re.shape
    re, im = (reshape(x, (outer_size, radix, rest * after)) for x in (re, im))
    if radix <= tuning.MAX_DENSE_FFT_RADIX:
        y = make_complex(*[reshape(x, shape) for x in _compute_dense_dft(re, im)])
    else:
        y = reshape(_compute_bluestein_fft(make_complex(re, im), radix, radix), shape)
    for table in twiddles:
        factors = (take_range(table, 0, range(part, part + 1)) for part in (0, 1))
        y = y * make_complex(*[reshape(x, (1, radix, rest, 1)) for x in factors])
    return move_axis(real(y), 1, 2), move_axis(imag(y), 1, 2)


def _compute_dense_dft(re: Array, im: Array) -> tuple[Array, Array]:
    """Return both parts of the DFT of an odd length, by matrix products.

    Samples j and -j have equal cosines and opposite sines, as do frequencies k and -k. That saves
    three quarters of the products.
    """
    outer_size, n, inner_size = re.shape
    half = n // 2
    roots = _compute_unit_roots(np.outer(range(1, half + 1), range(half + 1)), n)
    contract = Contract((outer_size, half, inner_size, half + 1), (0, 1, 2), (1, 3), (0, 3, 2))
    cosines, sines = (Constant.from_values(x, re.dtype)() for x in (roots.real, roots.imag))

    def compute_even_and_odd_terms(x: Array) -> tuple[Array, Array]:
        head, front = take_range(x, 1, range(1)), take_range(x, 1, range(1, half + 1))
        back = reverse(take_range(x, 1, range(half + 1, n)), [1])
        return head + contract(front + back, cosines), contract(front - back, sines)

    def join_frequencies(positive: Array, negative: Array) -> Array:
        return concatenate([positive, reverse(take_range(negative, 1, range(1, half + 1)), [1])], 1)

    (even_re, odd_re), (even_im, odd_im) = map(compute_even_and_odd_terms, (re, im))
    return (
        join_frequencies(even_re - odd_im, even_re + odd_im),
        join_frequencies(even_im + odd_re, even_im - odd_re),
    )


def _compute_ifft(z: Array, n: int, count: int | None = None) -> Array:
    """Compute the inverse FFT by swapping real and imaginary parts around a forward FFT."""
    y = _compute_fft(make_complex(imag(z), real(z)), n, count)
    return make_complex(imag(y), real(y))


def _compute_rfft(x: Array, n: int) -> Array:
    """Pack even and odd samples into a complex signal of length `n // 2`, transform it, and
    separate the two spectra by Hermitian symmetry.
    """
    if n % 2:
        return _compute_fft(convert(x, dtypes.to_complex(x.dtype)), n, n // 2 + 1)
    z = _compute_fft(
        make_complex(*[take_range(x, 1, range(start, n, 2)) for start in (0, 1)]), n // 2
    )
    # Halve first: avoids overflow.
    z = _scale_values(concatenate([z, take_range(z, 1, range(1))], 1), 0.5)
    mirrored = conj(reverse(z, [1]))
    return z + mirrored + (z - mirrored) * _make_rfft_twiddles(n, z.dtype)


def _compute_irfft(z: Array, n: int) -> Array:
    frequency = iota(z.shape[1], 1, 3)
    z = make_complex(real(z), where((frequency == 0) | (2 * frequency == n), 0, imag(z)))
    if n % 2:  # Each nonzero frequency also accounts for its conjugate.
        return real(_compute_ifft(where(frequency == 0, z, z + z), n))
    mirrored = conj(reverse(z, [1]))
    packed = z + mirrored + (z - mirrored) * conj(_make_rfft_twiddles(n, z.dtype))
    y = _compute_ifft(take_range(packed, 1, range(n // 2)), n // 2)
    return interleave(real(y), imag(y), 1)


def _compute_bluestein_fft(z: Array, n: int, count: int) -> Array:
    """Apply Bluestein's algorithm, for `n` with a large prime factor: 2jk = j² + k² - (k - j)²."""
    input_length, chirp = z.shape[1], _compute_unit_roots(np.arange(n) ** 2, 2 * n)
    fft_length = _choose_padded_length(input_length + count - 1)
    parts = (
        chirp[:count],
        np.zeros(fft_length - input_length - count + 1),
        chirp[input_length - 1 : 0 : -1],
    )
    response = _make_complex_column(np.fft.fft(np.concatenate(parts).conj()) / fft_length, z.dtype)
    input_chirp, output_chirp = (
        _make_complex_column(chirp[:length], z.dtype) for length in (input_length, count)
    )
    return (
        _compute_ifft(_compute_fft(z * input_chirp, fft_length) * response, fft_length, count)
        * output_chirp
    )


def _choose_padded_length(min_length: int) -> int:
    """Return the cheapest length of at least `min_length` for a convolution."""
    lengths = [odd << ((min_length - 1) // odd).bit_length() for odd in tuning.PADDED_FFT_FACTORS]
    return min(lengths, key=lambda n: n * _estimate_pass_count(_choose_radices(n)))


def _estimate_pass_count(radices: tuple[int, ...]) -> float:
    # A butterfly of radix above 8 spills registers, and takes longer to compile.
    return sum(1 + max(radix - 8, 0) / 12 for radix in radices)


@functools.lru_cache(256)
def _choose_radices(n: int) -> tuple[int, ...]:
    """Return the cheapest radices for length `n`.

    Those that are not unrolled come last, where their operands have long contiguous rows.
    """
    if n == 1:
        return ()
    radices = [radix for radix in tuning.FFT_RADICES if n % radix == 0]
    radices = radices or [next((r for r in range(2, math.isqrt(n) + 1) if n % r == 0), n)]
    return min(((r, *_choose_radices(n // r)) for r in radices), key=_estimate_pass_count)


# Tables


def _compute_unit_roots(powers: Values, n: int) -> Values:
    """Return exp(-2 pi i powers / n). The values 1, -1, i and -i are exact."""
    quadrants, remainder = np.divmod(4 * powers, n)
    return np.array([1, -1j, -1, 1j])[quadrants % 4] * np.exp(-0.5j * np.pi * remainder / n)  # type: ignore[no-any-return]


def _make_complex_column(values: Values, dtype: DType) -> Array:
    """Return complex `values` as a constant of shape [len(values), 1]."""
    parts = values.real[:, None], values.imag[:, None]
    return make_complex(*[Constant.from_values(part, dtypes.to_real(dtype))() for part in parts])


def _make_rfft_twiddles(n: int, dtype: DType) -> Array:
    return _make_complex_column(-1j * _compute_unit_roots(np.arange(n // 2 + 1), n), dtype)


def _make_twiddles(radix: int, remaining_length: int, dtype: DType) -> Array:
    def make_table(positions: range) -> Array:
        roots = _compute_unit_roots(np.outer(range(radix), positions), radix * remaining_length)
        return Constant.from_values(np.stack([roots.real, roots.imag]), dtype)()

    if remaining_length <= tuning.MAX_TWIDDLE_TABLE_ELEMENTS:
        return make_table(range(remaining_length))
    fine_length = next(
        size
        for size in range(math.isqrt(remaining_length), remaining_length)
        if remaining_length % size == 0
    )
    coarse, fine = (
        make_complex(*[reshape(take_range(table, 0, range(p, p + 1)), shape) for p in (0, 1)])
        for table, shape in [
            (
                make_table(range(0, remaining_length, fine_length)),
                (1, radix, remaining_length // fine_length, 1),
            ),
            (make_table(range(fine_length)), (1, radix, 1, fine_length)),
        ]
    )
    return reshape(
        concatenate([real(z := coarse * fine), imag(z)], 0), (2, radix, remaining_length)
    )
