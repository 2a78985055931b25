"""Policies for `checkpoint`: predicates that say whether a primitive's results may be saved."""

from typing import Any

from pullback.control.checkpoint import Named, Policy
from pullback.core.primitive import Primitive
from pullback.primitives.contraction import Contract

__all__ = [
    "checkpoint_dots", "checkpoint_dots_with_no_batch_dims", "dots_saveable",
    "dots_with_no_batch_dims_saveable", "everything_saveable", "nothing_saveable",
    "offload_dot_with_no_batch_dims", "save_and_offload_only_these_names",
    "save_any_names_but_these", "save_anything_except_these_names", "save_from_both_policies",
    "save_only_these_names",
]  # fmt: skip


def everything_saveable(*_: Any, **__: Any) -> bool:
    """Keep everything, as if there were no checkpoint."""
    return True


def nothing_saveable(*_: Any, **__: Any) -> bool:
    """Keep only the arguments. This is the default."""
    return False


def dots_saveable(prim: Primitive, /, *_: Any, **__: Any) -> bool:
    """Keep the results of matrix products and convolutions."""
    return isinstance(prim, Contract)


def dots_with_no_batch_dims_saveable(prim: Primitive, /, *_: Any, **__: Any) -> bool:
    """Keep the results of matrix products that have no batch dimensions."""
    return isinstance(prim, Contract) and not (
        prim.window_constraints or {*prim.lhs} & {*prim.rhs} & {*prim.out}
    )


checkpoint_dots = dots_saveable
checkpoint_dots_with_no_batch_dims = dots_with_no_batch_dims_saveable


def save_only_these_names(*names: str) -> Policy:
    """Keep the values that `checkpoint_name` gave one of `names`."""
    return lambda prim, /, *_, **__: isinstance(prim, Named) and prim.label in names


def save_any_names_but_these(*names: str) -> Policy:
    """Keep the values that `checkpoint_name` gave any other name."""
    return lambda prim, /, *_, **__: isinstance(prim, Named) and prim.label not in names


def save_anything_except_these_names(*names: str) -> Policy:
    """Keep all but the values that `checkpoint_name` gave one of `names`."""
    return lambda prim, /, *_, **__: not (isinstance(prim, Named) and prim.label in names)


def save_from_both_policies(policy_1: Policy, policy_2: Policy) -> Policy:
    """Keep what either policy keeps."""
    return lambda *args, **params: policy_1(*args, **params) or policy_2(*args, **params)


def offload_dot_with_no_batch_dims(offload_src: str, offload_dst: str) -> Policy:
    """Return `dots_with_no_batch_dims_saveable`: offloading is not implemented."""
    return dots_with_no_batch_dims_saveable


def save_and_offload_only_these_names(
    *, names_which_can_be_saved: list[str], names_which_can_be_offloaded: list[str],
    offload_src: str, offload_dst: str,
) -> Policy:  # fmt: skip
    """Keep the values with a name in either list: there is only the host's memory."""
    return save_only_these_names(*names_which_can_be_saved, *names_which_can_be_offloaded)
