"""The host's vector width, and the register blocking and memory layouts that follow from it."""

from llvmlite import binding

_FEATURES = binding.get_host_cpu_features()
LANES = 16 if _FEATURES.get("avx512f") else 8 if _FEATURES.get("avx") else 4
CACHE_LINE_BYTES = 64

# A matrix product's accumulators take 24 of 32 vector registers, or 12 of 16.
BLOCK_ROWS = 6
PANEL_VECTORS = 2 if LANES == 8 else 4
PANEL_COLUMNS = PANEL_VECTORS * LANES
"""The right operand of a matrix product is packed into contiguous panels of this many columns."""

MIN_STRIP_MINED_SIZE = 3 * LANES
"""A shorter last axis is always unrolled."""
PREFETCH_DISTANCE = 16
"""In gathered rows. It hides main memory latency, and the prefetched rows fit in the L1 cache."""


def count_panels(width: int) -> int:
    return -(-width // PANEL_COLUMNS)


def count_packed_bytes(inner_size: int, width: int) -> int:
    return 4 * PANEL_COLUMNS * count_panels(width) * inner_size
