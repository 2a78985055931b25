"""`pmap`: a `vmap` within one process, and a map over the processes once there are several."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

from pullback.core import hooks
from pullback.core.errors import make_error
from pullback.core.settings import active
from pullback.core.types import as_integers
from pullback.primitives.collectives import DeviceAxis
from pullback.runtime.mpi import launcher
from pullback.transforms.arguments import Function, as_positions, describe_transform, wraps_function
from pullback.transforms.jit import jit
from pullback.transforms.vmap import vectorize_function


def pmap(
    fun: Function | None = None, axis_name: Hashable = None, *, in_axes: Any = 0,
    out_axes: Any = 0, static_broadcasted_argnums: int | Iterable[int] = (), devices: Any = None,
    backend: str | None = None, axis_size: int | None = None,
    donate_argnums: int | Iterable[int] = (),
) -> Any:  # fmt: skip
    """Compile `fun` and map it over the devices.

    After `distributed.initialize()`, each process passes its own part, whose mapped axis has
    size 1, and collectives over `axis_name` span the processes. In a single process, or on this
    process's `devices`, it is `jit(vmap(fun))`, and unlike in JAX the axis may have any size.
    The results are sharded over the devices if there are enough of them.
    """
    if fun is None:
        return functools.partial(
            pmap, axis_name=axis_name, in_axes=in_axes, out_axes=out_axes,
            static_broadcasted_argnums=static_broadcasted_argnums, devices=devices, backend=backend,
            axis_size=axis_size, donate_argnums=donate_argnums,
        )  # fmt: skip
    description, static_argnums = (
        describe_transform("pmap", fun),
        as_integers(static_broadcasted_argnums),
    )

    @wraps_function(fun)
    def call_mapped(*args: Any, **kwargs: Any) -> Any:
        static_positions = as_positions(static_argnums, len(args), description, ValueError)
        axes = in_axes if isinstance(in_axes, (tuple, list)) else [in_axes] * len(args)
        omitted_positions = range(len(axes), len(args))  # Trailing static arguments need no axes.
        axes = [*axes, *[None for i in omitted_positions if i in static_positions]]
        axes = tuple(None if i in static_positions else axis for i, axis in enumerate(axes))
        processes = _select_processes(devices, backend, description)
        if {*processes} == {launcher.process_index()}:
            name = description if axis_name is None else axis_name
            make_axis = lambda size: DeviceAxis(size, name, check_vma=False)
            batched = vectorize_function(fun, axes, out_axes, axis_size, description, make_axis)
            return hooks.shard_mapped_axes(batched(*args, **kwargs), out_axes, name, devices)
        from pullback.transforms.spmd_map import map_over_processes  # Lazy: unused in one process.

        mapped_fun = map_over_processes(
            fun, axes, out_axes, axis_name, axis_size, processes, description
        )
        return mapped_fun(*args, **kwargs)

    return jit(call_mapped, static_argnums=static_argnums, donate_argnums=donate_argnums)


def _select_processes(devices: Any, backend: str | None, description: str) -> tuple[int, ...]:
    """Return the indices of the processes to map over. Raise if a move to a GPU is needed."""
    device_list = [] if devices is None else list(devices)
    requests_gpu = backend not in (None, "cpu") or any(
        device.platform != "cpu" for device in device_list
    )
    if requests_gpu and (launcher.world or not active.settings.default_device):
        fix = "Leave out `devices` and `backend`. In one process, it runs where its arguments are."
        raise make_error(NotImplementedError, f"{description} cannot map over GPUs.", fix=fix)
    return tuple(
        [device.process_index for device in device_list] or range(launcher.process_count())
    )
