"""The tuning constants of the target-independent compiler. Each backend has its own `tuning`."""

import math

DEFAULT_TRIP_COUNT = 10
"""The iterations that cost models assume for a loop whose trip count is unknown."""
TRACING_GC_THRESHOLD_OBJECTS = 100_000
"""The net allocations between two garbage collections while `jit` traces a function."""
GIL_SWITCH_INTERVAL_SECONDS = 1e-4
"""A worker needs the GIL between LLVM calls, and by default waits 5 ms for it."""

# Reassociation of products and sums

MIN_REASSOCIATED_TERMS = 256
"""A sum with fewer terms keeps its order, because reordering it would save too little."""
MAX_PRODUCT_PARSE_DEPTH = 12
"""The nested definitions through which an operand is expanded. It bounds compile time."""
MAX_PRODUCT_FACTORS = 8
"""The most factors and divisors whose contraction order is searched. It bounds compile time."""
MAX_PRODUCT_NODES = 6 * MAX_PRODUCT_FACTORS
"""The largest product tree that is parsed further. Signs and ones are nodes, but not factors."""
STORE_COST_MACS = 8
"""The cost of storing one element of an intermediate product, in multiply-adds."""
GUARD_FIXED_COST_MACS = 8192
"""The overhead of a run-time guard, in multiply-adds, which a reordering must save."""
GUARD_COST_MACS_PER_ELEMENT = 4
"""The further cost of a guard for each operand and result element that it reads."""
MAX_FALLBACK_SLICE_ELEMENTS = 1 << 17
"""The intermediate size that bounds the memory of a guard's fallback, which runs in slices."""
MAX_FALLBACK_OUTPUT_SLICE_ELEMENTS = 1 << 22
"""The intermediate size up to which the fallback slices an output axis instead of a summed one."""

MIN_EARLY_SUM_TERMS, MAX_LAPLACIAN_DIRECTIONS = 4, 4096
"""The directions for which a Laplacian is carried forward. With fewer, it saves too few passes."""
MIN_EARLY_SUM_MACS, MIN_EARLY_SUM_MAC_FRACTION = 1 << 22, 0.2
"""The multiply-adds that an early sum must save to repay compiling its guard's fallback too."""

# Slices and scatters

MAX_SLICE_PUSHDOWN_DEPTH = 24
"""The nested rule applications through which a diagonal is pushed. It bounds the recursion."""
MAX_STORED_ELEMENTS_PER_GATHER = 8
"""This many consecutive elements cost about as much to compute as one at a random index."""
MAX_SCATTER_SUM_TERMS = 96
"""The definitions that are visited to decompose a sum into scatters. It bounds compile time."""
MIN_SPARSITY_RATIO = 64
"""The array elements per updated element from which a scatter is cheaper than a dense update."""
MIN_SPARSE_SUM_ELEMENTS = 1 << 14
"""A smaller scatter stays in cache, so it is formed before it is summed."""
MIN_SPARSE_SUM_RATIO = 4
"""The factor by which summing only the updated rows must reduce the work."""
MIN_WIDE_ROW_ELEMENTS = 16
"""The row length that fills a vector. Loops over shorter rows leave lanes idle."""

# Reductions and scans

MAX_SMALL_CONTRACTION_MACS = 1024
"""A contraction this small becomes a product and a sum, which fuse with their neighbors."""
MAX_FUSED_REDUCTION_SIZES = math.inf, 12, 2
"""The longest reduction to decompose, indexed by how many operands of a contraction are reused."""
REDUCTION_BLOCK_ELEMENTS = 4096
"""The terms per block of a long reduction. Blocks bound the rounding error and run in parallel."""
REDUCTION_BLOCK_ROWS = 128
"""The same for a reduction over wide rows, where each lane accumulates a term of every row."""
MIN_PARALLEL_OUTPUT_ELEMENTS = 256
"""A reduction with fewer results is parallelized over its blocks instead of its results."""
MIN_BLOCK_PARALLEL_ELEMENTS = 1 << 20
"""So is a reduction over wide rows with this many terms in all."""
MIN_LONG_ROW_ELEMENTS = 256
REDUCTION_BLOCK_LONG_ROWS = 32
"""Such a reduction over long rows has fewer per block, so that a prefetched block fits in L2."""
MIN_DEFERRED_DIVISION_ELEMENTS = 4096
"""The maximum of this many quotients is computed from their dividends."""
MAX_UNROLLED_PREFIX_ELEMENTS = 4
"""The longest prefix scan that is unrolled into elementwise operations, which can be fused."""
MIN_SCAN_CARRY_ELEMENTS = 256
"""A `scan` is rewritten only with a carry this large, whose memory traffic is worth saving."""
MAX_UNROLLED_SCAN_NODES = 64
"""The node count of the largest unrolled `scan`. It bounds compile time."""
MAX_DISTRIBUTED_ROWS = 64
MIN_DISTRIBUTED_BYTES_PER_ROW = 16 << 10
"""A product is moved out of a `scan` if it has this few rows, and a weight this large for each."""
MAX_DISTRIBUTED_BYTES = 32 << 20
MAX_DISTRIBUTED_GROWTH_RATIO = 4
"""Its stacked values may take these bytes, or this multiple of the memory of the xs and ys."""

# Materialization

MAX_KERNEL_NODES = 160
"""The graph nodes per kernel. LLVM's compile time is superlinear in the size of a basic block."""
MAX_INLINED_USES = 16
"""The most uses at which a value is inlined. Each one duplicates its code."""
MAX_INLINED_CONCAT_OPERANDS = 4
"""An inlined concatenation costs a select or a loop per operand, so a longer one is stored."""
MAX_NONAFFINE_CONCAT_INDICES = 1
"""The indices with divisions at which a kernel can read concatenations and be partitioned."""
MAX_RECOMPUTE_CYCLES = 4.0
"""The cycles per vector of the most expensive value that is recomputed instead of stored."""
MAX_RECOMPUTATIONS = 5.0
"""The evaluations per element of a cheap value above which storing and loading it is faster."""
MIN_UNCACHED_BYTES, UNCACHED_STORE_CYCLES = 16 << 20, 24.0
"""A value of this size is stored in main memory, at this cost per vector for a store and a load."""
MIN_BROADCAST_FACTOR = 8
"""An operand this many times smaller than its consumer is stored or hoisted, and costs nothing."""
MAX_TINY_ELEMENTS = 16
"""The size of an array that fits in a few registers."""
MAX_TINY_RECOMPUTATIONS = 1024.0
"""The evaluations per element of a tiny constant above which it is stored, to collapse its axes."""
MAX_STREAMED_SOURCE_RATIO = 0.7
"""A large value is not hoisted out of a loop if its sources have this fraction of its bytes."""
MAX_PACKED_BLOCK_ELEMENTS = 1 << 15
"""A larger contraction operand is blocked, and the other operand is repacked for each block."""
MIN_REPACKED_MACS_PER_ELEMENT = 256
"""The reuse of a contraction operand below which it is assumed to be packed only once."""

# Memory

MIN_DONOR_BYTES = 512
"""A smaller donated argument is not overwritten, so that its result may stay in registers."""
MIN_IN_PLACE_BLOCKED_BYTES = 128 << 10
"""A contraction or tiling updates no smaller buffer in place, since its tail needs more code."""
MAX_HOISTED_READER_FRACTION = 1 / 16
"""A buffer's readers precede a tiling that may overwrite it, if their results are this small."""
MIN_REORDERING_GAIN_BYTES = 256 << 10
"""The memory that reordering stages must save. The traced order has better cache locality."""
MIN_REORDERING_GAIN_FRACTION = 1 / 32
"""The same, as a fraction of the peak."""
MIN_SIZE_ORDERED_ARENA_BYTES = 16 << 20
"""A smaller arena may fit in the cache, so its locality matters more than its fragmentation."""
MAX_SIZE_ORDERED_BUFFERS = 256
"""The largest buffers, which may be allocated in order of size. It bounds compile time."""
MAX_HOISTED_TRANSPOSE_BYTES = 16 << 20
"""A larger operand of a contraction is not transposed before a loop, which would duplicate it."""
MIN_RELEASED_SOURCE_BYTES = 16 << 20
"""A small gather from a computed array of this size is stored, so that the array can die."""
MAX_PENDING_TERMS = 8
"""A partial sum is stored once its inlined terms load this many times its size."""
MIN_PENDING_TERM_BYTES = 4 << 20
"""The terms of a sum may always keep this much memory alive."""
MIN_FREED_BYTES = 16 << 10
"""The smallest buffer whose readers are hoisted to free it. It bounds compile time."""
MAX_HOISTED_STAGES = 24
"""The stages that are hoisted together to free one buffer. It bounds compile time."""

# Kernels and layouts

MAX_KERNEL_EXPRS = 300
"""The expression nodes of the largest kernel that kernel fusion creates. It bounds compile time."""
MAX_KERNEL_STORES = 24
"""The stores of the largest kernel that kernel fusion creates. Each one needs a pointer."""
MIN_BOUNDARY_RATIO = 64
"""A loop is split at a bounds check if it is this many times longer than the undecided range."""
MAX_NARROW_ROW_ELEMENTS = 4
"""Rows this short do not vectorize, so an array that is read repeatedly is transposed."""
MAX_TRANSPOSED_ROW_ELEMENTS = 128
"""The longest reduced row that is transposed. Longer rows amortize their horizontal reduction."""
MIN_TRANSPOSED_ROWS = 32
"""The row count from which the columns of a transposed array fill vectors."""
CONFLICT_STRIDE_BYTES = 2048
"""Addresses that are a multiple of this apart compete for cache sets, so FFT buffers are padded."""
PLANE_PADDING_LINES = 9
"""The cache lines of padding between the real and imaginary planes of an FFT buffer."""
