"""Matrix products in block-scaled formats, such as those of the OCP Microscaling specification.

The elements of a block along the contracted axis are 8-bit or 4-bit floats that share one scale.
Operands are rounded to that format, and then multiplied in float32.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback import lax
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.tuples import remove_items, take_items
from pullback.core.types import as_integers
from pullback.numpy.validation import require_choice
from pullback.primitives.elementwise import convert, where
from pullback.primitives.promotion import require_real
from pullback.transforms.abstract_eval import eval_shape
from pullback.transforms.custom_derivatives import custom_vjp

__all__ = ["get_scaled_dot_general_config", "scaled_dot_general", "scaled_matmul"]

_FORMATS = {
    "mxfp8": (32, "float8_e4m3fn", "float8_e8m0fnu"),
    "mxfp4": (32, "float4_e2m1fn", "float8_e8m0fnu"),
    "nvfp4": (16, "float4_e2m1fn", "float8_e4m3fn"),
}
"""The block size, element dtype and scale dtype of each mode."""


@dataclass
class BlockScaleConfig:
    """A block-scaled format. In the mode "nvfp4", `global_scale` multiplies every block's scale."""

    mode: str
    block_size: int
    data_type: DTypeLike
    scale_type: DTypeLike
    global_scale: ArrayLike | None


def get_scaled_dot_general_config(
    mode: str, global_scale: ArrayLike | None = None
) -> BlockScaleConfig:
    """The format `mode`, for `scaled_dot_general`: "mxfp8", "mxfp4" or "nvfp4"."""
    require_choice("get_scaled_dot_general_config", "mode", mode, _FORMATS)
    block_size, *names = _FORMATS[mode]
    if mode != "nvfp4":
        global_scale = None
    elif global_scale is None:
        global_scale = jnp.ones((), dtypes.float32)
    data_type, scale_type = (dtypes.parse_dtype(name).type for name in names)
    return BlockScaleConfig(mode, block_size, data_type, scale_type, global_scale)


def _widen_to_float32(x: Array) -> Array:
    """Convert `x` to float32, unless it has 64 bits or is complex."""
    return x if x.dtype == dtypes.float64 or x.dtype.kind == "c" else convert(x, dtypes.float32)


def _get_max_value(dtype: DTypeLike) -> float:
    return float(dtypes.finfo(dtypes.parse_dtype(dtype)).max)


def _round_to_dtype(x: Array, dtype: DTypeLike) -> Array:
    """Round the float32 `x` to the nearest finite value of `dtype`."""
    limit = _get_max_value(dtype)
    return convert(convert(jnp.clip(x, -limit, limit), dtypes.parse_dtype(dtype)), dtypes.float32)


def _quantize_blocks(x: Array, config: BlockScaleConfig) -> Array:
    """Round the float32 `x` to the format `config`, with blocks along its last axis."""
    batch_size, row_count, length = x.shape
    padded = jnp.pad(x, [(0, 0), (0, 0), (0, -length % config.block_size)])
    block_count = padded.shape[2] // config.block_size
    blocks = padded.reshape(batch_size, row_count, block_count, config.block_size)
    largest = jnp.max(abs(blocks), axis=3, keepdims=True)
    min_scale = largest / _get_max_value(config.data_type)
    if config.global_scale is None:  # The smallest power of 2 at which no element saturates.
        mantissa, exponent = jnp.frexp(min_scale)
        exponent = jnp.maximum(where(mantissa == 0.5, exponent - 1, exponent), -126)
        scale = jnp.ldexp(jnp.ones_like(min_scale), exponent)
    else:
        global_scale = jnp.asarray(config.global_scale, dtypes.float32).reshape(())
        scale = _round_to_dtype(min_scale / global_scale, config.scale_type) * global_scale
    rounded = _round_to_dtype(blocks / where(scale == 0, 1, scale), config.data_type) * scale
    # The formats have no infinity, and only a scale can be NaN.
    rounded = where(largest < math.inf, rounded, math.nan)
    return lax.slice_in_dim(jnp.reshape(rounded, padded.shape), 0, length, axis=2)


def _multiply_quantized(configs: Sequence[BlockScaleConfig], lhs: Array, rhs: Array) -> Array:
    """Return [batch, m, k] times [batch, n, k] transposed, in the formats `configs[:2]`."""
    return jnp.matmul(_quantize_blocks(lhs, configs[0]), _quantize_blocks(rhs, configs[1]).mT)


def _compute_cotangents(
    configs: Sequence[BlockScaleConfig], operands: tuple[Array, Array], ct: Array
) -> tuple[Array, Array]:
    """Treat rounding as the identity, and quantize each backward product along its own axis."""
    (lhs, rhs), (lhs_config, rhs_config, ct_config) = operands, configs
    if ct_config.mode == "nvfp4":  # As in JAX, only the forward pass uses this format.
        return ct @ rhs, ct.mT @ lhs
    return (
        _multiply_quantized([ct_config, rhs_config], ct, rhs.mT),
        _multiply_quantized([ct_config, lhs_config], ct.mT, lhs.mT),
    )


_quantized_matmul = custom_vjp(_multiply_quantized, nondiff_argnums=(0,))
_quantized_matmul.defvjp(
    lambda configs, *operands: (_multiply_quantized(configs, *operands), operands),
    _compute_cotangents,
)


def scaled_matmul(
    lhs: Array, rhs: Array, lhs_scales: Array, rhs_scales: Array,
    preferred_element_type: DTypeLike = np.float32,
) -> Array:  # fmt: skip
    """[batch, m, k] times [batch, n, k] transposed, where each block along k has its own scale."""

    def apply_scales(x: Array, scales: Array) -> Array:
        x, scales = as_array(x, "scaled_matmul"), as_array(scales, "scaled_matmul")
        is_compatible = x.ndim == scales.ndim == 3 and x.shape[:2] == scales.shape[:2]
        if not is_compatible or scales.shape[2] == 0 or x.shape[2] % scales.shape[2]:
            message = "scaled_matmul needs [batch, rows, k] with scales of [batch, rows, blocks]."
            fix = "The blocks must divide k."
            raise make_error(
                ValueError,
                message,
                describe_operand(x, "operand"),
                describe_operand(scales, "scales"),
                fix=fix,
            )
        x, scales = _widen_to_float32(x), _widen_to_float32(scales)
        return x * jnp.repeat(scales, x.shape[2] // scales.shape[2], axis=2)

    left, right = apply_scales(lhs, lhs_scales), apply_scales(rhs, rhs_scales)
    return jnp.astype(left @ right.mT, preferred_element_type)


def scaled_dot_general(
    lhs: ArrayLike, rhs: ArrayLike, dimension_numbers: Any,
    preferred_element_type: DTypeLike = np.float32,
    configs: Sequence[BlockScaleConfig] | None = None, implementation: str | None = None,
) -> Array:  # fmt: skip
    """`lax.dot_general`, with `lhs`, `rhs` and the cotangent rounded to the three `configs`."""
    dot_general = functools.partial(
        lax.dot_general,
        dimension_numbers=dimension_numbers,
        preferred_element_type=preferred_element_type,
    )
    if configs is None:
        return dot_general(lhs, rhs)
    if len(configs) != 3:
        message = f"scaled_dot_general needs 3 configs, but got {len(configs)}."
        raise make_error(ValueError, message, fix="Give those of lhs, rhs and the cotangent.")
    result_type = eval_shape(dot_general, lhs, rhs)  # It validates `dimension_numbers`.
    operands = map(_reshape_to_matrices, (lhs, rhs), *dimension_numbers)
    result = _quantized_matmul(tuple(configs), *operands)
    return convert(result.reshape(result_type.shape), result_type.dtype)


def _reshape_to_matrices(operand: ArrayLike, contracted_axes: Any, batch_axes: Any) -> Array:
    """Return `operand` in float32, with the axes [batch, free, contracted]."""
    x = as_array(operand, "scaled_dot_general")
    require_real("scaled_dot_general", x)
    batch_axes, contracted_axes = as_integers(batch_axes), as_integers(contracted_axes)
    groups = batch_axes, remove_items(range(x.ndim), batch_axes + contracted_axes), contracted_axes
    transposed = convert(x, dtypes.float32).transpose([axis for axes in groups for axis in axes])
    return jnp.reshape(transposed, [math.prod(take_items(x.shape, axes)) for axes in groups])
