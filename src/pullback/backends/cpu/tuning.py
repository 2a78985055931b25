"""The tuning constants of the CPU backend. Vector and cache sizes are fields of `Target`.

A node is a scalar expression node, and a MAC is a multiply-add.
"""

# The core and its threads

FMA_LATENCY_CYCLES = 4
PORT_COUNT = 2
"""The FMAs, and also the loads, that a core issues per cycle."""
SHUFFLE_BLOCK_BYTES = 16
"""Shuffles are cheap within each aligned block of this size in a register."""
MAX_OUT_OF_BOUNDS_BYTES = 512
"""The furthest a masked load may start from its buffer: it is very slow on an unmapped page."""
MIN_TASK_CYCLES = 2500
"""The least work for which dispatch to another core is profitable."""
MAX_TASKS = 256
"""Per launch."""
SUFFICIENT_TASK_COUNT = 8
"""Outer loops with this many iterations need no inner loop to supply more tasks."""
MIN_WORK_STEALING_CYCLES = 100_000
"""The launch cost from which threads use work stealing."""
POLL_INTERVAL_CYCLES = 50_000_000
"""The work between two checks for an interrupt."""
UNKNOWN_COST_CYCLES = 10_000
"""Charged to the poll interval for work whose cost is unbounded."""
MAX_GIL_HOLD_CYCLES = 20_000
"""A shorter program runs without releasing the GIL."""

# Compile time and code size

FIRST_PARTITION_LINES = 200
MEAN_PARTITION_LINES = 1000
"""LLVM has a fixed cost per partition, but that is the unit of parallelism and of caching."""
FUNCTION_OVERHEAD_LINES = 50
"""LLVM's fixed cost per function, in lines that take as long."""
UNOPTIMIZED_COST_RATIO = 0.25
"""LLVM's time for a line of an unoptimized function, relative to an optimized one."""
MIN_UNOPTIMIZED_PARTITION_LINES = 50
"""Unoptimized functions that cost less than this many optimized lines join another partition."""
MAX_COMPILE_WORKERS = 3
"""Python emits code too slowly to keep more workers busy."""
MAX_LAUNCHES_PER_BLOCK = 32
"""Per LLVM basic block."""
MIN_OVERWRITTEN_OPERAND_BYTES = 4 << 20
"""A kernel overwrites a dead operand of this size, which saves memory and its traffic."""
MAX_REGISTER_BUFFER_BYTES = 256
"""In a loop, a buffer of up to this size may live in registers."""
MAX_INLINED_KERNEL_NODES = 800
MAX_TOTAL_INLINED_NODES = 12_000
"""Limits on the nodes unrolled into enclosing loops: per kernel (above), and per function."""
MAX_INLINED_KERNEL_ITERATIONS = 12
"""Inlined code is scalar. With more iterations, a call to a vectorized kernel is faster."""
MAX_REGISTER_CARRIES = 128
"""With more small carries than this, they stay in memory: register allocation is superlinear."""
MAX_MEMCPY_BYTES = 16 << 10
"""A copy of up to this size is a `memcpy`, and not a kernel that threads can share."""
MAX_FOLDED_KERNEL_ITERATIONS = 32
MIN_FOLDING_RATIO, MAX_FOLDING_RATIO = 2, 10
"""A kernel beyond the inlining limits is inlined if unrolling shrinks it by at least the first
ratio. One that would have to shrink by more than the second is not tried.
"""
MIN_HOT_CYCLES = 20_000
"""The cost from which a loop nest justifies the code growth of unrolling or partitioning."""
SHORT_KERNEL_CYCLES = 200
"""A kernel's execution count weighs at most its cost in multiples of this."""
MAX_COLD_CYCLES_RATIO = 0.02
MAX_NEGLIGIBLE_CYCLES_RATIO = 0.0015
"""The shares of the run time that all cold kernels, and all negligible ones, may take. Without
optimization a loop kernel takes up to twice as long, and a contraction up to six times.
"""
NOMINAL_CORE_COUNT = 4
ROUGH_ACCESS_CYCLES = 1.5
ROUGH_LAUNCH_CYCLES = 20
"""The cost model that ranks unscheduled kernels. An access is one vector's load or store."""
MAX_INLINED_COLD_KERNEL_NODES = 24
MIN_FISSION_CYCLES = 10_000
"""Above this kernel cost, long dependency chains are split into separate loops."""

# Vectorization

MAX_REGISTERS_PER_VALUE = 4
"""The widest vector that covers a whole short loop."""
MAX_SHUFFLE_STRIDE_ELEMENTS = 4
"""Up to this stride, a vector is shuffled out of a wider load instead of loaded per lane."""
MAX_TABLE_REGISTERS = 4
"""The largest lookup table that is permuted in registers instead of gathered."""
MAX_INNER_ITERATIONS = 16
"""The total trip count up to which loops may be nested inside the vector loop."""
MAX_TRANSPOSE_ROWS = 8
"""The rows of a transpose that one iteration processes."""
MAX_TRANSPOSE_NODES = 40
"""The largest kernel that is transposed in registers."""
MIN_PEEL_TRIP_COUNT = 4
MAX_PEEL_ITERATION_CYCLES = 40
"""A reduction's partial last vector is peeled if its loop is this long and this cheap."""

# The cost model of loop kernels

LOOP_OVERHEAD_CYCLES = 3.0
ITERATION_OVERHEAD_CYCLES = 0.5
SCALAR_ACCUMULATE_CYCLES = 2
HORIZONTAL_REDUCTION_CYCLES = 8
INVARIANT_LOAD_CYCLES = 0.25
INDEX_DIVISION_CYCLES = 2
CONTIGUOUS_ACCESS_CYCLES = 0.5
SHUFFLED_ACCESS_CYCLES = 1.5
"""Per register that is accessed and shuffled."""
INDEXED_LANE_CYCLES = 2.0
STRIDED_STORE_LANE_CYCLES = 1.5
STRIDED_LOAD_LANE_CYCLES = 1.0
LATENCY_RATIO = 8
"""An operation's latency, as a multiple of its cycles."""
LAPACK_CALL_CYCLES = 300
LAPACK_ELEMENT_CYCLES = 20
LAPACK_MAC_CYCLES = 0.1
"""A call on n elements takes about n**1.5 multiply-adds."""

# Unrolling and coalescing

MIN_UNROLLED_LOOP_CYCLES = 4000
MIN_UNROLLED_REDUCTION_VECTORS = 8
"""A vector loop is unrolled if it reaches either limit."""
SHORT_BODY_CYCLES = 7
MAX_UNROLLED_THROUGHPUT_RATIO = 0.4
"""A longer body is unrolled only if its cycles are at most this fraction of its latency."""
MIN_LONG_BODY_LOOP_CYCLES = 6000
SHORT_REDUCTION_BODY_CYCLES = 4
MAX_UNROLL_FACTOR = 4
"""For long bodies in loops of the above cost, and for short reduction bodies. Others get 2."""
MAX_UNROLLED_BODY_CYCLES = 60
REGISTER_SPILL_BODY_CYCLES = 40
"""A longer body would spill registers if unrolled more than twice."""
MAX_FULLY_UNROLLED_NODES = 16
MAX_FULLY_UNROLLED_HOT_ITERATIONS = 6
MAX_FULLY_UNROLLED_ITERATIONS = 4
MAX_UNROLLED_TERMS = 16
"""The length of the longest reduction that may be unrolled."""
MAX_UNROLLED_TRIP_COUNT = 64
MAX_UNROLLED_NODES = 300
MAX_COALESCED_VECTORS = 9
"""The vectors per iteration of a coalesced loop."""
MAX_UNROLLED_REDUCTION_COST_RATIO = 0.7
MAX_UNROLLED_LOOP_COST_RATIO = 0.8
MAX_COALESCED_COST_RATIO = 0.8
"""The costs, relative to the original nest, below which each transformation is applied."""

# Loop partitioning

MAX_LOOP_PARTITIONS = 9
MIN_LOOP_PARTITION_CYCLES = 300
MIN_FREE_PARTITION_CYCLES = 10_000
"""Above this cost, a scalar loop is partitioned if that adds no code."""
MAX_SIMPLER_PARTITION_NODE_RATIO = 0.7
MIN_SIMPLER_PARTITION_NODES = 40
"""A larger scalar loop is partitioned if every partition shrinks to the above ratio."""
MAX_PARTITION_GROWTH_RATIO = 1.5
MAX_PARTITION_GROWTH_NODES = 30
MIN_BOUNDARY_PEEL_CYCLES = 100_000
MIN_INTERIOR_EXTENT_RATIO = 0.9
MAX_INTERIOR_NODE_RATIO = 0.85
"""Boundaries are peeled if the interior is this long and this small, relative to the loop."""
MASK_COST_NODES = 4
"""The cost of a vectorized condition beyond its own nodes, mostly from masking a load."""

# Software prefetch

MIN_PREFETCH_CYCLES = 50_000
MIN_PREFETCH_TRIP_COUNT = 64
PREFETCH_BATCH_ITERATIONS = 1024
"""How many iterations have their condition evaluated together."""
PREFETCH_DISTANCE_ITERATIONS = 24
MIN_PREFETCHED_BLOCK_ROWS = 16
"""The hardware prefetcher tracks the rows of a shorter reduction."""
MAX_PREFETCH_CACHE_LINES = 4
"""Per row. The hardware prefetcher covers the rest of a longer row."""

# Contractions: lowering and search

STORE_RELOAD_CYCLES = 3
"""The cost of storing a vector and reloading it."""
MIN_EXTRA_KERNEL_MACS = 1_000_000
"""The multiply-add count that justifies compiling an additional kernel."""
MIN_AMORTIZED_PACKING_MACS_PER_ELEMENT = 96
"""The reuse of an operand from which packing it at each iteration of a loop adds little time."""
MAX_AMORTIZED_PREPACKED_BYTES = 32 << 20
"""The total size of such operands that are still packed once, before their loops."""
MIN_MERGED_AXES_MACS = 4_000_000
MAX_NAIVE_CONTRACTION_MACS = 64
MIN_COMPLEX_CONTRACTION_MACS = 1024
"""Per batch element. Smaller contractions fuse better with separate real and imaginary parts."""
MIN_LARGE_PROBLEM_CYCLES = 100_000
"""The peak cycles above which edge tiles and more unrolling justify their compile time."""
MAX_UNROLLED_MACS = 112
MAX_SMALL_UNROLLED_MACS = 36
"""Multiply-adds in the body of the innermost loop."""
NOMINAL_TASK_COUNT = 8
"""Reductions are split for this many tasks, so that sums do not depend on the thread count."""
TASKS_PER_THREAD = 4
MAX_REDUCTION_SPLITS = 64
MAX_EXTRA_SPLIT_COST_RATIO = 0.01
"""The splits are doubled while their stores cost less than this fraction of the total."""
MAX_VECTOR_AXIS_CANDIDATES = 3
MAX_CANDIDATE_COST_RATIO = 1.15
"""A vector axis whose lower bound exceeds the best by this ratio is not searched."""
MIN_BLOCK_SEARCH_CYCLES = 20_000
"""A smaller single-task problem is not blocked."""
MICROKERNEL_COST_WEIGHT = 2
LONG_REDUCTION_STEPS = 128
"""The reduction length above which a tile's wider micropanel may exceed L1."""
MAX_ACCUMULATED_TERMS = 4096
"""The terms added sequentially into one accumulator. More would lose accuracy."""
ACCUMULATED_TERMS_PENALTY_EXPONENT = 0.1
"""The cost is multiplied by this power of the ratio by which the above is exceeded."""
PACK_ESTIMATE_CYCLES_PER_VECTOR = 4
MIN_BROADCAST_MICROPANEL_CYCLES = 4_000_000
"""In a shorter problem, packing the broadcast operand in micropanels costs more than it saves."""
MIN_ALWAYS_PACKED_CYCLES_PER_VECTOR = 100
"""An operand with this much reuse is packed, unless the microkernel reads it in long ranges."""
MAX_PACK_COST_RATIO = 0.15
"""Optional packing is skipped if it costs more than this fraction of the peak cycles."""
MAX_HARDWARE_PREFETCH_STRIDE_BYTES = 256
MIN_SKIPPED_PADDING_FRACTION = 0.02
MIN_SKIPPED_PADDING_TERMS = 128
"""A window's padding is skipped if it is this fraction of a reduction of this many terms."""

# Contractions: prefetching the next block

MIN_BLOCK_PREFETCH_CYCLES = 1_000_000
"""A shorter contraction gains too little to justify the code."""
MIN_PREFETCHED_BUFFER_L2_RATIO = 2
"""A smaller buffer is probably in a cache already."""
MAX_PREFETCHED_BLOCK_L2_RATIO = 4
MIN_PREFETCHED_BYTES_PER_CYCLE = 0.4
"""With less traffic, the prefetch loops cost more than the stalls that they hide."""
PREFETCH_INTERVAL_STEPS = 96
"""The reduction steps of the microkernel between two batches of prefetches."""
MAX_PREFETCH_BATCH_LINES = 24
"""More outstanding misses would stall the core."""

# Contractions: streaming the large operand of a product with few rows

MAX_STREAMED_ROWS = 32
"""The most uses of each element of a streamed operand. Packing pays for more."""
MAX_COSTLY_STREAMED_ROWS = 16
"""The same for an operand that needs arithmetic, or whose rows have conflict misses."""
MIN_STREAMED_TERMS = 32
"""A shorter reduction is bound by its stores."""
MIN_STREAMED_NARROW_ELEMENTS = 4096
MIN_STREAMED_VECTORS = 4
"""The least length of the contiguous axis."""
MIN_STREAMED_DOT_VECTORS_PER_ROW = 8
MAX_REQUIRED_DOT_VECTORS = 64
"""If that axis is reduced, each result costs a sum over lanes, so it must be longer."""
MAX_STREAMED_REPEAT_CYCLES = 8
"""Per vector of the operand, the most that evaluating it once per tile of rows may add."""
MAX_STREAMED_TILE_ROWS = 4
MAX_STREAMED_TILE_VECTORS = 8
NARROW_DOT_TILE_VECTORS = 4
"""Widening hides the FMA latency, and fewer concurrent rows are read faster."""
STREAMED_BLOCK_TERMS = 8
"""The rows of the operand that are read concurrently. They fit in one L1 set."""
MULTI_ROW_BLOCK_TERMS = 16
"""The same for several rows of results, which have more partial sums, if no misses conflict."""
MAX_STREAMED_DOT_TERMS = 8192
MAX_STREAMED_BLOCK_OUTPUTS = 16384
MIN_STREAMED_RANGE_BYTES = 512
"""The shortest contiguous range that a task reads. Further tasks come from split-K."""
MIN_SPLIT_TERMS_PER_ROW = 32
"""It bounds the traffic of the partial sums, relative to that of the operand."""
MIN_PREFETCH_DISTANCE_BYTES = 4096
MIN_HARDWARE_PREFETCH_RANGE_BYTES = 4096
MAX_PREFETCH_DISTANCE_BYTES = 64 << 10
MIN_STREAMED_TASK_CYCLES = 3000
MAX_STREAMED_TASKS = 64
MAX_STREAMED_SPLITS = 32
STREAMED_TASKS_PER_THREAD = 1, 4
"""If blocks divide the contiguous axis, which shortens the ranges, and if they do not."""

# Contractions: the microkernel's cost model

TINY_PROBLEM_CYCLES = 2000
TINY_PROBLEM_REGISTERS = 12
"""A tiny problem uses fewer registers, which shortens its code."""
STEP_CYCLES_PER_LOAD = 0.04
LONG_STEP_VECTOR_CYCLES = 2.7
LONG_MICROKERNEL_STEPS = 300
SHORT_STEP_VECTOR_CYCLES = 1.3
"""A reduction step costs these cycles per vector of the tile, divided by the register count."""
STEP_OVERHEAD_CYCLES = 0.15
REGISTER_TILE_OVERHEAD_CYCLES = 12
ACCUMULATOR_REDUCTION_CYCLES = 4
"""The cost of summing the lanes of an accumulator."""
LARGE_DOT_STEP_COST_RATIO = 1.12
"""Vectors along a reduction axis load both operands at full width, which stalls beyond L2."""
MAX_PENALIZED_STRIDE_ELEMENTS = 64
COST_RATIO_PER_STRIDE_ELEMENT = 6e-4
CONFLICTING_OPERAND_COST_RATIO = 0.03

# Contractions: the cache's cost model. Reads, packs and stores are per vector.

BLOCK_L2_FRACTION = 0.45
"""The usable part of L2 for all blocks of a task."""
FULL_MISS_L2_RATIO = 40
"""The miss rate also grows linearly, and reaches 1 at this multiple of L2."""
STREAMED_L2_FRACTION = 0.55
RESIDENT_L1_FRACTION = 0.6
STRIDED_OPERAND_L2_FRACTION = 0.5
"""A larger strided operand stalls the microkernel unless it is packed."""
STRIDED_STALL_CYCLES = 1.4
FULL_STRIDED_STALL_TERMS = 256
MAIN_MEMORY_L2_RATIO = 8
"""An array of more than this multiple of L2 is assumed to be in main memory."""
L2_READ_CYCLES = 0.5
OUTER_READ_CYCLES = 1.5
L3_READ_MISS_CYCLES = 8
MEMORY_READ_MISS_CYCLES = 80
MEMORY_WRITE_MISS_CYCLES = 300
CACHE_WRITE_MISS_CYCLES = 3
"""The four miss costs apply once per contiguous range."""
PACK_COPY_CYCLES = 2
PACK_ROW_CYCLES = 3.5
PACK_SHUFFLE_LEVEL_CYCLES = 1.6
PACK_LANE_CYCLES = 1.5
PACK_MISS_CYCLES = 3.5
CONTIGUOUS_STORE_CYCLES = 2
STRIDED_STORE_CYCLES = 6
STORE_MISS_CYCLES = 3
SPLIT_STORE_CYCLES = 5
MEMORY_SPLIT_STORE_CYCLES = 15
"""Replaces the above for partial sums that exceed the caches."""
SPLIT_OVERHEAD_CYCLES = 1500
RELOAD_CYCLES = 0.1
RELOAD_MISS_CYCLES = 0.3
RELOAD_DISTANCE_CYCLES = 1.5
"""Per doubling of a resident block beyond the size of L2."""
L2_MISS_BYTES_PER_CYCLE = 27
L2_TRAFFIC_STALL_CYCLES = 0.32
"""Times the square of the vectors that a step loads from L2, divided by the register count."""
PARTIAL_SUM_TILE_CYCLES = 15
PARTIAL_SUM_CYCLES = 0.5
PARTIAL_SUM_MISS_CYCLES = 2.5
"""The costs of resuming the accumulation in each further reduction block."""
BLOCK_OVERHEAD_CYCLES = 100
IDLE_TASKS_PER_CORE = 0.15
MIN_UNEVEN_PROBLEM_CYCLES = 4_000_000
MIN_UNEVEN_IDLE_TASKS = 0.5
"""In a longer problem the cores drift apart, so that one finishes half a task early on average."""

# Winograd convolution

MAX_WINOGRAD_WINDOW_AXES = 2
MIN_WINOGRAD_PEAK_CYCLES = 1_000_000
"""Smaller problems save too little to justify compiling more kernels."""
MAX_WINOGRAD_COST_RATIO = 0.8
"""The maximum cost relative to the direct convolution."""
WINOGRAD_MULTIPLY_COST_RATIO = 1.05
"""The cost of the multiplications relative to peak, before the overheads below."""
WINOGRAD_L2_MISS_OVERHEAD_RATIO = 3
WINOGRAD_OVERHEAD_STEPS = 4
WINOGRAD_OVERHEAD_ROWS = 0.5
WINOGRAD_SINGLE_VECTOR_OVERHEAD_RATIO = 0.3
WINOGRAD_TRANSFORM_CYCLES_PER_VECTOR = 2
WINOGRAD_CACHED_LAYOUT_CYCLES_PER_VECTOR = 6
L3_L2_RATIO = 32
"""The assumed size of L3, as a multiple of L2."""
WINOGRAD_LAYOUT_CYCLES_PER_VECTOR = 12
WINOGRAD_SHARED_CYCLES_PER_VECTOR = 5
WINOGRAD_TILE_OVERHEAD_CYCLES = 1000

# Tiling of graph regions

MIN_REGION_SEED_BYTES = 32 << 10
"""The minimum size of the value from which a region is grown."""
MIN_EVICTED_SEED_BYTES = 16 << 20
"""A smaller value that an unprofitable region evicts gains too little to justify another search."""
MIN_TILE_MACS_PER_ELEMENT = 40
"""The minimum multiply-adds per element that each tile must repack or leave as a partial sum."""
MAX_CACHED_REPEATED_ELEMENTS = 1 << 17
MIN_TILE_MACS_PER_UNCACHED_ELEMENT = 400
"""Replaces the above for a weight that is too large to stay in L2 from one tile to the next."""
SMALL_VALUE_RATIO = 6
"""A value that is this many times smaller than a region's seed may be left outside the region."""
TARGET_TILE_COUNT = 8
MAX_REGION_TASK_CYCLES = 8_000_000
"""Larger tiles run sequentially, and each of their kernels is parallelized instead."""
SEQUENTIAL_TILE_COST_RATIO = 0.1
"""Such a kernel has fewer tasks and less reuse than the untiled one, which costs this fraction."""
MIN_TILE_CONTIGUOUS_BYTES = 256
"""Contiguous bytes that a tile needs of an array larger than L2. Smaller arrays need a quarter."""
TILE_L2_FRACTION, MAX_TILE_L2_FRACTION = 0.4, 0.8
TILE_REPEATED_COST_RATIO = 0.02
"""A tile grows towards the larger fraction while its repeated work exceeds this share of it."""
BOUNDARY_WORKING_SET_FRACTION = 0.75
"""The part of a region's operands and results that counts toward its working set."""
MEMORY_CYCLES_PER_BYTE = 0.1
L3_CYCLES_PER_BYTE = 0.05
FORK_JOIN_CYCLES = 3000
MIN_FORK_JOIN_REGION_CYCLES = 30_000
MIN_FORK_JOIN_CACHED_FRACTION = 0.5
"""A region beyond both limits saves a fork-join per materialized value."""
TILE_KERNEL_OVERHEAD_CYCLES = 100
REPEATED_ELEMENT_CYCLES = 0.4
"""Per element that each tile repacks or leaves as a partial sum."""
TILE_REMAINDER_COST_RATIO = 0.04
TILE_SIZE_DOUBLING_COST_RATIO = 0.05
UNALIGNED_TILE_COST_RATIO = 0.02
MIN_TILE_SIZE_RATIO = 0.75
"""How far a tile may fall below the minimum size, to divide its axis evenly."""

# Nested tiling of pairwise values

MIN_PAIRWISE_BYTES = 4 << 20
MIN_UNMASKED_PAIRWISE_BYTES = 16 << 20
"""A smaller value stays in L3, so it is tiled only to skip masked blocks."""
MIN_PAIRWISE_EXTENT = 384
MIN_SKIPPED_EXTENT = 768
MIN_SKIPPED_MACS = 1 << 18
"""A masked product with few rows is tiled, to skip blocks, if it reaches both limits."""
MIN_PAIRWISE_SIZE_RATIO = 4
"""The minimum size of a pairwise value, relative to each operand and result of its region."""
MAX_PAIRWISE_PASSES = 3
"""A value that would be computed more often is stored."""
MAX_RECOMPUTED_MATMUL_DEPTH = 128
"""The multiply-adds per pair that take about as long as storing and reloading its values."""
MIN_RECOMPUTED_BYTES = 128 << 20
MIN_RECOMPUTED_INPUT_FRACTION = 1 / 4
"""A deeper product is computed again only if it reaches both limits."""
MIN_PAIRWISE_TASKS = 8
MAX_PARTIAL_FRACTIONS_BY_TASK_COUNT = {32: 1 / 8, 64: 1 / 16}
"""The size of all tasks' partial results, relative to the pairwise value, by task count."""
MAX_TASK_PARTIAL_BYTES = 4 << 20
"""With larger partial results there is one copy of them, and each kernel is parallel instead."""
MIN_PAIRWISE_MATMUL_DEPTH = 8
"""The multiply-adds per pair from which a region needs tall tiles, to amortize packing."""
PAIRWISE_MATMUL_ROWS = 128
PAIRWISE_ROWS = 16
PAIRWISE_BLOCK_BYTES = 128 << 10
MASKED_BLOCK_BYTES = 64 << 10
MAX_MASKING_BIAS = -9000.0
"""A block of an added bias that is nowhere greater is presumed to be masked, and then checked."""
MIN_PARALLEL_MASK_ELEMENTS = 1 << 17
MIN_MASKED_BLOCK_COUNT = 8
MIN_BLOCK_COLUMNS = 64

# Tiling of a gather with its source

MIN_TILED_GATHER_L2_RATIO = 8
"""A smaller source stays in L3 between the kernel that writes it and the gather."""
MIN_WINDOW_HALO_RATIO = 6
"""The size of a tile's window, relative to the part that a neighboring tile also computes."""
MIN_GATHER_TILES, MAX_GATHER_TILES = 3, 256
GATHER_SOURCE_CYCLES_PER_BYTE = 0.4
"""The cost of writing a source to main memory, and gathering from there."""

# Tiling of batched loops

MIN_TILED_LOOP_CYCLES = 40_000
MAX_LOOP_TASK_CYCLES = 1e9
"""A task cannot be interrupted, so it must not be long."""
MIN_TILED_ITERATION_CYCLES = 300
"""The cost of one iteration on one tile that amortizes its overhead."""
AMORTIZED_TILE_SIZE_RATIO = 16
"""The preferred tile size, relative to the size that just reaches the above cost."""
MAX_CONTRACTION_LOOP_TILES = 16
MAX_LOOP_TILES = 128
MIN_LOOP_TILE_ROWS = 8
MIN_LONG_ROW_ELEMENTS = 64
"""Short rows need this minimum tile size to fill a vector, and contractions to fill a register
tile.
"""

# Scatters

MIN_PARTITIONED_WINDOW_ELEMENTS = 12
MIN_PARTITIONED_SCATTER_ELEMENTS = 100_000
MAX_SCATTER_PARTITIONS = 8
"""Every thread reads every index, so more partitions give little speedup."""
MIN_NARROW_SCATTER_INDICES = 64
MAX_NARROW_WINDOW_ELEMENTS = 3
MAX_SCATTER_COPY_RATIO = 4
"""The size of a destination that may be copied, relative to the updates."""
MAX_MASKED_SCATTER_ELEMENTS = 10
"""The largest destination that is computed by a masked reduction."""
MAX_PRIVATE_COPIES = 64
MIN_UPDATES_PER_PRIVATE_ELEMENT = 3
MIN_PRIVATE_COPY_STEPS = 4096
MIN_PRIVATE_CHUNK_INDICES = 8
"""Per private copy: the total step count, and the chunk length along the split axis."""

# Linear algebra and FFTs

MAX_ELIMINATION_ROWS = 20
MAX_ELIMINATION_RHS_COLUMNS = 48
MIN_ELIMINATION_MATRICES = 32
"""The limits for elimination to be vectorized across a batch, instead of calling LAPACK."""
MAX_VECTORIZED_LAPACK_RANK = 25
MAX_VECTORIZED_LAPACK_ELEMENTS = 1024
"""The limits for QR, `eigh` and SVD to be vectorized across a batch: on a matrix's shorter side,
and on the size of it and of each factor. Above 25 rows LAPACK uses another algorithm."""
VECTORS_PER_MATRIX_GROUP = 2
"""Independent vectors hide the latency of each rotation's square root and division."""
VECTORIZED_LAPACK_ELEMENT_CYCLES = 15
FFT_RADICES = 8, 16, 12, 10, 9, 7, 6, 13, 11, 5, 4, 3, 2
"""In order of preference. A pass's vector length is the product of the preceding radices."""
MAX_DENSE_FFT_RADIX = 140
"""The pass for any other prime factor up to this is a matrix product."""
MIN_BLUESTEIN_PASS_COLUMNS = 8
"""A larger prime factor gets a pass of Bluestein's algorithm if the smaller factors have this
product. Otherwise that algorithm computes the whole transform."""
PADDED_FFT_FACTORS = 1, 3, 5, 7, 9, 15, 21, 25, 35, 45, 49
"""Bluestein's algorithm pads to one of these times a power of two."""
MAX_TWIDDLE_TABLE_ELEMENTS = 1 << 14
"""A longer row of twiddle factors is computed as the outer product of two short tables."""

# Special functions

MIN_INCOMPLETE_FUNCTION_ELEMENTS = 256
"""SciPy evaluates fewer elements in less time than the native loops take to compile."""
MAX_BESSEL_RECURRENCE_STEPS = 2000
"""The recurrence takes more steps than its argument. For a larger argument, SciPy is faster."""
RECURRENCE_STEPS_PER_ITERATION = 4
SERIES_TERMS_PER_ITERATION = 4
CONTINUED_FRACTION_PAIRS_PER_ITERATION = 3

# Sparse products

SPARSE_BLOCK_ENTRIES = 1024
"""The products that are buffered in L1 at a time."""
SPARSE_WINDOW_RATIO = 1.5
"""The length of a row's masked window, relative to the mean row length."""
MAX_SPARSE_BUFFERED_BYTES = 68
"""The mean row size up to which buffering costs less than a mispredicted branch per row."""
SPARSE_SAMPLE_ROWS = 32
"""The consecutive rows whose lengths decide whether the branch predictor would learn them."""
SPARSE_UNROLL_ENTRIES, MAX_SPARSE_FIXED_ROW_ENTRIES = 8, 32
"""The unrolled entries of a row with, and without, a test for its end between them."""
SPARSE_ACCUMULATOR_ENTRIES = 16
"""The mean row length for which each accumulator beyond the second is used."""
