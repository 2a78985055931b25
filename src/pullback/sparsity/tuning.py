"""Limits of the sparsity analysis, and the thresholds at which a dense Jacobian is compressed."""

MAX_PATTERN_NONZEROS = 10**8
"""Coloring and decompression take about 40 bytes per non-zero."""
SAMPLED_ROW_COUNT = 64
"""The number of rows from which the size of a large union is estimated."""
MAX_UNROLLED_ITERATIONS = 16
"""A longer loop is analyzed from a summary of its body, if that needs no per-iteration index."""
MAX_SUPPORT_DEPTH = 16
"""The number of operations through which the structural zeros of a factor are followed."""

VJP_COST_IN_JVPS = 1.5
"""A VJP stores the residuals of loops, and turns gathers into scatters."""
MIN_BICOLORING_GAIN = 2
"""Dense rows get VJPs of their own if that divides the number of passes by at least this."""
MAX_COMPRESSED_ELEMENTS = 2**31 - 1
"""The limit on the results of all colored passes together, which int32 offsets address."""
MIN_BANDED_ELEMENTS, BAND_GROUP_SIZE = 1 << 20, 4096
"""The size of compressed results from which offsets are coded by `Band`, and its group size."""

MIN_COMPRESSION_RATIO = 8
"""A dense Jacobian is compressed if that divides its number of passes by at least this."""
MIN_DENSE_PASSES, MIN_DENSE_ELEMENTS = 128, 1 << 18
"""A smaller Jacobian takes too little time to repay the analysis."""
MAX_DENSE_BYTES = 1 << 30
"""Decompression stores the whole Jacobian, while its consumer may fuse with the dense form."""
MAX_OPTIONAL_STEPS = 4096
"""The number of loop-body nodes after which an analysis that is only an optimization aborts."""
MAX_ROW_PROOF_STEPS = 512
"""The same for the proof that rows are independent, which every eager call repeats."""
