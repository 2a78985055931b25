"""Errors for the attributes and keywords that PyTorch's or NumPy's arrays have, and `Array` lacks.

Each attribute is a descriptor that raises AttributeError, so `hasattr` is false. A `__getattr__`
would instead run Python code for every failed lookup, and the trace cache makes one per tracer.
"""

import re
from typing import NoReturn

from pullback.core import hooks
from pullback.core.array import Array, Shaped
from pullback.core.errors import append_error_note, make_error
from pullback.core.source_info import Source, get_current_source

_DIFFERENTIATE = "Differentiate the function that computes it: grads = grad(loss)(params)."
_ATTRIBUTE_FIXES = {
    "backward": _DIFFERENTIATE,
    "grad": _DIFFERENTIATE,
    "requires_grad": _DIFFERENTIATE,
    "requires_grad_": _DIFFERENTIATE,
    "detach": "Write lax.stop_gradient(x).",
    "numpy": "Write np.asarray(x), outside jit, grad and vmap.",
    "cpu": "Write device_get(x) for a NumPy array, or device_put(x, device).",
    "cuda": "Write device_put(x, devices('gpu')[0]).",
    "to": "Write x.astype(dtype), or device_put(x, device).",
    "float": "Write x.astype(jnp.float32).",
    "double": "Write x.astype(jnp.float64).",
    "half": "Write x.astype(jnp.float16).",
    "long": "Write x.astype(int).",
    "dim": "Write x.ndim.",
    "numel": "Write x.size.",
    "t": "Write x.T.",
    "permute": "Write x.transpose(axes).",
    "unsqueeze": "Write jnp.expand_dims(x, axis).",
    "expand": "Write jnp.broadcast_to(x, shape).",
    "clone": "Arrays are immutable, so x needs no copy.",
    "contiguous": "Arrays are always contiguous: remove the call.",
    "clamp": "Write x.clip(min, max).",
    "masked_fill": "Write jnp.where(mask, value, x).",
    "gather": "Write jnp.take_along_axis(x, indices, axis).",
    "pow": "Write x ** exponent.",
    "softmax": "Write nn.softmax(x, axis).",
    "norm": "Write jnp.linalg.norm(x).",
    "fill": "Arrays are immutable. Write x = jnp.full_like(x, value).",
    "zero_": "Arrays are immutable. Write x = jnp.zeros_like(x).",
    "put": "Arrays are immutable. Write x = x.at[indices].set(values).",
    "resize": "Arrays are immutable. Write x = jnp.resize(x, shape).",
    "append": "Arrays are immutable. Write x = jnp.append(x, values), or stack a list at the end.",
} | {name: f"Write jnp.{name}(x)." for name in ("abs", "exp", "log", "sqrt", "tanh")}
_KEYWORD_FIXES = {
    "dim": "The parameter is named `axis`.",
    "requires_grad": _DIFFERENTIATE,
}


class _MissingAttribute:
    """A descriptor that raises AttributeError with `fix`, on an instance and on the class."""

    def __init__(self, name: str, fix: str) -> None:
        self.message, self.fix = f"An array has no attribute {name!r}.", fix
        self.cached_text: tuple[Source | None, str] = None, f"{self.message}\n{fix}"
        """The last location and its error text, since a library may probe in a loop."""

    def __get__(self, x: object, *args: object) -> NoReturn:
        cached_source, text = self.cached_text
        if (source := get_current_source()) != cached_source:
            text = str(make_error(AttributeError, self.message, fix=self.fix))
            self.cached_text = source, text
        # Without `obj`, Python would append a similar name, such as `copy` for `cpu`.
        raise AttributeError(text, obj=None)

    __set__ = __get__


def _list_attributes(x: Array) -> list[str]:
    return [name for name in object.__dir__(x) if name not in _ATTRIBUTE_FIXES]


def _reject_shape_assignment(x: Array, shape: object) -> NoReturn:
    message = "Arrays are immutable, and `shape` cannot be assigned to."
    raise make_error(AttributeError, message, fix=f"Write x = x.reshape({shape}).")


def add_keyword_note(error: TypeError) -> None:
    """If `error` is Python's for a keyword argument of PyTorch's, note the equivalent."""
    match = re.search(r"unexpected keyword argument '(\w+)'$", str(error))
    if match and (fix := _KEYWORD_FIXES.get(match[1])):
        append_error_note(error, fix)


hooks.add_members(
    Array,
    {name: _MissingAttribute(name, fix) for name, fix in _ATTRIBUTE_FIXES.items()}
    | {
        "__dir__": _list_attributes,
        "shape": vars(Shaped)["shape"].setter(_reject_shape_assignment),
    },
)
