"""The discrete Fourier transform, computed by NumPy or lowered to `Butterflies` passes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Values
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Linear, Tangent
from pullback.core.tuples import replace_item
from pullback.core.types import ArrayType, Shape
from pullback.eager.rules import EagerRules
from pullback.primitives.arithmetic import conj
from pullback.primitives.elementwise import scalar_like, where
from pullback.primitives.shapes import get_batch_dim, iota, shift_axes

type Kind = Literal["fft", "ifft", "rfft", "irfft"]

_MAX_NUMPY_ELEMENTS, _MAX_NUMPY_SIGNALS = 1 << 15, 512
OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
"""Maps a `norm` to the one under which the inverse transform has the same scale factor."""


@frozen
class Fourier(Linear, EagerRules):
    """A transform of signals of `lengths` along `axes`. `kind` and `norm` are NumPy's.

    The spectrum of a real signal holds only the non-negative frequencies along the last of `axes`.
    """

    kind: Kind
    axes: tuple[int, ...]
    lengths: Shape
    norm: str = "backward"

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        assert x.dtype.kind == ("f" if self.kind == "rfft" else "c")
        length = self.lengths[-1]
        size = length // 2 + 1 if self.kind == "rfft" and length else length
        dtype = dtypes.to_real(x.dtype) if self.kind == "irfft" else dtypes.to_complex(x.dtype)
        return ArrayType(replace_item(x.shape, self.axes[-1], size), dtype)

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        size = max(types[0].size, results[0].size)  # NumPy has a high overhead per signal.
        is_fast = size <= _MAX_NUMPY_ELEMENTS and size <= _MAX_NUMPY_SIGNALS * min(self.lengths)
        return is_fast and types[0].size * results[0].size > 0

    def impl(self, x: Values) -> Any:
        if len(self.axes) == 1:
            return getattr(np.fft, self.kind)(x, *self.lengths, *self.axes, self.norm)
        return getattr(np.fft, f"{self.kind}n")(x, self.lengths, self.axes, self.norm)

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        if self.kind in ("fft", "ifft"):
            return [self(ct)]  # The matrix is symmetric.
        # Each frequency but zero and Nyquist's also stands for its negative, so it counts twice.
        spectrum = ct.aval if self.kind == "rfft" else x
        frequency = iota(spectrum.shape[self.axes[-1]], self.axes[-1], x.ndim)
        is_self_conjugate = (frequency == 0) | (2 * frequency == self.lengths[-1])
        multiplicities, norm = (
            where(is_self_conjugate, scalar_like(spectrum, 1), 2),
            OPPOSITE_NORM[self.norm],
        )
        if self.kind == "rfft":
            return [replace(self, kind="irfft", norm=norm)(conj(ct) * (1 / multiplicities))]
        return [conj(replace(self, kind="rfft", norm=norm)(ct)) * multiplicities]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        return replace(self, axes=shift_axes(self.axes, get_batch_dim(dims)))(*args), get_batch_dim(
            dims
        )
