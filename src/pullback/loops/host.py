"""Detection of the host CPU, and selection of the target to compile for."""

import functools
import os
from dataclasses import replace

from pullback.core import operating_system
from pullback.core.errors import make_error
from pullback.loops.llvm_binding import using_llvm
from pullback.loops.target import NAMED_TARGETS, Target


@functools.cache
def get_host_target() -> Target:
    with using_llvm() as llvm:
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        features = llvm.get_host_cpu_features()
    if triple.startswith(("aarch64", "arm64")):
        base_name = "neon"
    elif triple.startswith("x86_64"):
        base_name = (
            "avx512" if features.get("avx512vl") else "avx2" if features.get("avx2") else "sse"
        )
    else:
        raise make_error(
            RuntimeError, f"pullback compiles for x86-64 and 64-bit Arm, not {triple}."
        )
    sizes = {
        name: size for name, size in operating_system.read_cache_sizes()._asdict().items() if size
    }
    return replace(
        NAMED_TARGETS[base_name], triple=triple, cpu=cpu, features=features.flatten(), **sizes
    )


def get_current_target() -> Target:
    """Return the host, or the target that the environment variable PULLBACK_TARGET names.

    A narrower target runs as it would on its own hardware. A target that the host does not support
    supplies only its vector width, registers and caches: its schedules run, slowly, on the host's
    instructions.
    """
    return _resolve_target(os.environ.get("PULLBACK_TARGET", ""))


@functools.cache
def _resolve_target(name: str) -> Target:
    host_target = get_host_target()
    if not name:
        return host_target
    if name not in NAMED_TARGETS:
        raise make_error(
            ValueError, f"PULLBACK_TARGET is {name!r}, not one of {', '.join(NAMED_TARGETS)}."
        )
    named = replace(NAMED_TARGETS[name], triple=host_target.triple)
    if (
        NAMED_TARGETS[name].is_x86 == host_target.is_x86
        and named.vector_bytes <= host_target.vector_bytes
    ):
        return named
    return replace(named, cpu=host_target.cpu, features=host_target.features)
