"""Arranging devices for a `Mesh`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core.array import Values
from pullback.sharding import make_mesh

__all__ = ["create_device_mesh", "create_hybrid_device_mesh"]


def create_device_mesh(
    mesh_shape: Sequence[int], devices: Any = None, *, contiguous_submeshes: bool = False,
    allow_split_physical_axes: bool = False,
) -> Values:  # fmt: skip
    """Return the devices in process order, as an array of `mesh_shape`.

    MPI launchers give a host's processes consecutive ranks, so the last axis stays within a host
    where possible.
    """
    return make_mesh(mesh_shape, range(len(mesh_shape)), devices=devices).devices


def create_hybrid_device_mesh(
    mesh_shape: Sequence[int], dcn_mesh_shape: Sequence[int], devices: Any = None, *,
    process_is_granule: bool = False, should_sort_granules_by_key: bool = True,
    allow_split_physical_axes: bool = False,
) -> Values:  # fmt: skip
    """Return a grid of `dcn_mesh_shape` blocks, each of `mesh_shape` consecutive devices."""
    shape = [outer * inner for outer, inner in zip(dcn_mesh_shape, mesh_shape, strict=True)]
    blocks = create_device_mesh([*dcn_mesh_shape, *mesh_shape], devices)
    interleaved_axes = np.arange(blocks.ndim).reshape(2, -1).T.ravel().tolist()
    return blocks.transpose(interleaved_axes).reshape(shape)
