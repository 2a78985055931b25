"""The tuning constants of the CUDA backend. Rates and durations were measured on an H100."""

# The device

SM_COUNT = 132
"""Schedules assume this many SMs, so that reductions are split identically on every device."""
LAUNCH_CYCLES = 3500
"""The duration of an empty kernel."""
MEMORY_BYTES_PER_CYCLE = 1600
"""The memory bandwidth of the whole device."""
CACHE_LINE_BYTES = 128
"""The bytes that L1 serves per access."""
SECTOR_BYTES = 32
"""The bytes that L1 fetches per miss."""

# Grid kernels

THREADS_PER_BLOCK = 128
GRID_THREADS = SM_COUNT * 1024
"""The number of threads that saturates the device."""
VECTOR_ELEMENTS = 4
"""The maximum number of contiguous, aligned elements in one load or store."""
MAX_UNROLLED_TERMS = 16
"""The largest reduction that is unrolled."""
MAX_UNROLLED_INSTRUCTIONS = 300
"""The longest kernel whose short reductions are unrolled."""
MAX_UNSPLIT_TERMS_PER_THREAD = 32
"""A reduction with more terms per thread is split if that occupies idle threads."""
MAX_REDUCTION_TERMS_PER_THREAD = 1024
"""The most terms that one thread accumulates, which bounds the rounding error of a sum."""
MAX_COARSENED_EXPRS = 400
"""The largest kernel in which a thread computes several points."""
MAX_TILED_TRANSPOSE_EXPRS = 50
"""The largest kernel in which a thread computes a square tile of points."""
MIN_CLAMPED_AXIS_ELEMENTS = 32
"""A longer axis may be unrolled by a factor that does not divide it, repeating the last index."""
SCAN_CHUNK_ELEMENTS = 32
"""The elements of a prefix scan that one thread processes."""

# Register-tiled contractions

MIN_TILED_MACS = 1 << 16
"""With fewer multiply-adds, launch overhead dominates under any schedule."""
MAX_TILE_ACCUMULATORS = 128
MAX_TILE_MACS = 1200
MAX_CONTRACTION_TERMS_PER_THREAD = 1 << 14
"""The most terms that one thread accumulates, which bounds the rounding error of a sum."""
MAX_FUSED_PHASES = 8
MAX_FUSED_TAPS = 64
"""The limits for the phases of a strided contraction to share one kernel."""
MIN_TRANSPOSE_USES = 256
"""The uses per element above which an operand is transposed for coalesced loads."""
MATERIALIZATION_CYCLES = 180
"""The product of arithmetic cycles and uses per element that costs as much as a store and load."""
MIN_EPILOGUE_USES = 4
"""The uses per element above which an operand is stored by the contraction that produces it."""

# cuBLAS

GEMM_MACS_PER_CYCLE = 105 * SM_COUNT
"""The float32 throughput of the whole device."""
MIN_GEMM_SIDE_ELEMENTS = 16
GEMM_TILE_SIDE_ELEMENTS = 32
LARGE_GEMM_TILE_SIDE_ELEMENTS = 64
SPLIT_GEMM_SLOWDOWN_FACTOR = 1.8
"""The cost of splitting a long reduction, which cuBLAS does to occupy every SM."""
BLAS_WORKSPACE_BYTES = 32 << 20

# Persistent kernels

MAX_SERIAL_INSTRUCTIONS = 1500
"""The limit for a kernel that runs on a single thread."""
MAX_BATCH_ELEMENT_INSTRUCTIONS = 6000
"""The limit for a kernel with one thread per batch element."""
MIN_BATCH_ELEMENTS = 32
"""The smallest batch that gets one thread per element."""
MAX_BLOCK_STAGE_INSTRUCTIONS = 100_000
"""The limit for each stage that a thread block runs cooperatively."""
COOPERATIVE_THREADS = 256
MAX_REGISTER_BYTES = 1024
"""The largest buffer that a thread keeps in registers."""
MAX_SHARED_BYTES = 40 << 10
MAX_KERNEL_PARAMETERS = 400

# The runtime

MIN_GRAPH_LAUNCHES = 3
MAX_GRAPH_LAUNCHES = 4000
"""The range of sequence lengths that are captured as a CUDA graph."""
MAX_CACHED_GRAPHS = 32
"""The captured graphs kept per sequence, one for each combination of buffer addresses."""
MAX_CACHED_SCALARS = 256
