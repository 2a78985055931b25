"""Descriptions of target CPUs: vector width, register count and cache sizes."""

import math

from pullback.core.frozen import frozen

_PAGE_BYTES, _RESERVED_WAYS = 4096, 4


@frozen
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    """The sizes of a core's private caches."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")

    @property
    def min_masked_load_bytes(self) -> int:
        """The smallest element size that supports masked loads, or 16 if none does."""
        return {32: 4, 64: 1}.get(self.vector_bytes, 16)

    @property
    def has_float16_conversion(self) -> bool:
        """Whether one instruction converts a vector between float16 and float32."""
        has_f16c = "+f16c" in self.features or self.cpu in ("x86-64-v3", "x86-64-v4")
        return has_f16c or self.triple.startswith(("aarch64", "arm64"))

    def has_variable_permute(self, itemsize: int) -> bool:
        """Whether one instruction permutes a vector of `itemsize`-byte elements by run-time
        indices.
        """
        return self.vector_bytes >= 32 and itemsize >= 4

    def has_conflict_misses(self, rows: int, step: int) -> bool:
        """Whether `rows` rows, `step` bytes apart, need more ways of an L1 set than are available.

        Addresses that are a page apart map to the same set.
        """
        return rows * math.gcd(step, _PAGE_BYTES) > self.l1_bytes - _RESERVED_WAYS * _PAGE_BYTES

    def get_vector_width(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
NAMED_TARGETS = {
    "sse": Target(_X86, "x86-64-v2", "", 16, 16),
    "avx2": Target(_X86, "x86-64-v3", "", 32, 16),
    "avx512": Target(_X86, "x86-64-v4", "", 64, 32, l2_bytes=1 << 20),
    "neon": Target(_ARM, "generic", "+neon", 16, 32, l1_bytes=64 << 10, l2_bytes=1 << 20),
}
