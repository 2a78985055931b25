"""Printing and inspecting values inside transformed code.

Each function runs in program order, once each time that execution reaches it: once per batch
element under `vmap`, and only in the forward pass under `grad`. So `ordered` has no effect.
"""

import builtins
import code
import functools
import logging
import re
import string
from dataclasses import dataclass
from typing import Any

from pullback.core import tree
from pullback.core.array import Array, as_array
from pullback.core.errors import make_error
from pullback.core.source_info import get_current_source, iterate_user_frames
from pullback.sharding import Sharding
from pullback.transforms.arguments import Function, describe_transform
from pullback.transforms.callbacks import run_effect_callback

__all__ = [
    "breakpoint", "callback", "inspect_array_sharding", "log", "print", "visualize_array_sharding",
    "visualize_sharding",
]  # fmt: skip


def callback(
    callback: Function | None = None, *args: Any, ordered: bool = False, partitioned: bool = False,
    **kwargs: Any,
) -> Any:  # fmt: skip
    """Call `callback(*args, **kwargs)` on concrete arrays, and ignore its result."""
    if callback is None:
        return _callback
    return run_effect_callback(
        describe_transform("debug.callback", callback), callback, args, kwargs
    )


_callback = callback


@dataclass(frozen=True)
class _MessageWriter:
    fmt: str
    to_log: bool

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        text = self.fmt.format(*args, **kwargs)
        if self.to_log:
            logging.getLogger("pullback").info(text)
        else:
            builtins.print(text, flush=True)


def _check_format(fmt: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise at trace time unless the fields of `fmt` match `args` and `kwargs` exactly."""
    parts = [(field, spec) for _, field, spec, _ in string.Formatter().parse(fmt)]
    fields = [field for field, _ in parts if field is not None]
    fields += re.findall(r"\{(.*?)\}", "".join(spec or "" for _, spec in parts))
    names = [re.split(r"[.\[]", field)[0] for field in fields]
    used_keys = {*map(str, range(names.count(""))), *names} - {""}
    provided_keys = {*map(str, range(len(args))), *kwargs}
    if used_keys != provided_keys:
        raise make_error(
            ValueError,
            f"The format {fmt!r} has fields {sorted(used_keys)}, but the values are "
            f"{sorted(provided_keys)}.",
            fix='Write debug.print("x is {}", x). An f-string is filled in too early, by a tracer.',
        )


def _emit_message(
    to_log: bool, fmt: str | None = None, /, *args: Any, ordered: bool = False,
    partitioned: bool = False, skip_format_check: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    if fmt is None:
        return functools.partial(_emit_message, to_log, skip_format_check=skip_format_check)
    if not isinstance(fmt, str):
        message = f"debug.print needs a format string first, but got {type(fmt).__name__}."
        raise make_error(TypeError, message, fix='Write debug.print("{}", x).')
    if not skip_format_check:
        _check_format(fmt, args, kwargs)
    return run_effect_callback("debug.print", _MessageWriter(fmt, to_log), args, kwargs)


def print(fmt: str | None = None, *args: Any, **kwargs: Any) -> Any:
    """Print `fmt.format(*args, **kwargs)` when the values are known.

    The keywords `ordered`, `partitioned` and `skip_format_check` are options, not values.
    """
    return _emit_message(False, fmt, *args, **kwargs)


def log(fmt: str | None = None, *args: Any, **kwargs: Any) -> Any:
    """Like `print`, but to the logger "pullback", at the level INFO."""
    return _emit_message(True, fmt, *args, **kwargs)


def breakpoint(*, token: Any = None, **options: Any) -> Any:
    """Open Python's own prompt here, with the caller's arrays as its variables. Returns `token`."""
    frame = next(iterate_user_frames())
    arrays = {name: x for name, x in frame.f_locals.items() if isinstance(x, Array)}
    banner = f"Stopped at {get_current_source()}\nArrays: {', '.join(arrays)}. Ctrl-D goes on."
    run_effect_callback(
        "debug.breakpoint", lambda xs: code.interact(banner, local=xs, exitmsg=""), [arrays], {}
    )
    return token


def inspect_array_sharding(value: Any, *, callback: Function) -> None:
    """Call `callback` with the sharding of each array in `value`. Under `jit`, at trace time."""
    for leaf in tree.leaves(value):
        callback(as_array(leaf).sharding)


def visualize_sharding(shape: tuple[int, ...], sharding: Sharding, **style: Any) -> None:
    """Print the devices that hold each shard of `shape`, as a grid. `style` has no effect."""
    if len(shape) not in (1, 2):
        message = f"visualize_sharding needs a shape of 1 or 2 axes, but got {shape}."
        raise make_error(ValueError, message)
    labels: dict[int, dict[int, list[str]]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        row, column = [0, *(entry.start or 0 for entry in index)][-2:]
        label = f"{device.platform.upper()} {device.id}"
        labels.setdefault(row, {}).setdefault(column, []).append(label)
    for _, cells in sorted(labels.items()):
        builtins.print("|", " | ".join(", ".join(cells[c]) for c in sorted(cells)), "|")


def visualize_array_sharding(arr: Array, **style: Any) -> None:
    """Call `visualize_sharding` with the shape and sharding of `arr`."""
    visualize_sharding(arr.shape, arr.sharding, **style)
