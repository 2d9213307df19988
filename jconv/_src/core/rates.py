"""The numbers from which every cost is estimated. Nothing is timed at run time.

They are fitted to AMD Zen 2, Zen 4 and Intel Ice Lake cores. A cost is in cycles of one core.
"""

# A core's vector units.
FMA_PER_CYCLE = LOADS_PER_CYCLE = 2
FMA_LATENCY = 4
USUAL_LANES = 8  # For estimates that are the same on every machine.
SHUFFLE_CYCLES = 1.5
TRANSFORM_CYCLES = 2.5  # Of Winograd's transforms, for each point of each vector.
SLOW_OPERATION_CYCLES = {  # For each vector.
    **{"bfloat16": 2, "float16": 2, "div": 4, "sqrt": 4, "rsqrt": 8},
    **dict.fromkeys(("exp", "expm1", "sin", "cos", "logistic", "sigmoid", "silu", "tanh"), 10),
    **dict.fromkeys(("log", "log1p", "erf", "erfc"), 20),
}

# Memory.
BYTES_PER_CYCLE = 16  # To or from memory beyond a core's own caches.
STREAMED_BYTES_PER_CYCLE = 8  # The same when all cores do little else. A store counts twice.
CACHED_BYTES_PER_CYCLE = 32  # From the shared cache, while a kernel computes.
CROSSING_BYTES_PER_CYCLE = 4  # From one core's cache to another's.
SPILLED_BYTES_PER_CYCLE = 24  # For a task's data beyond each of these shares of its core's cache:
CACHE_SHARES = (0.4, 1.25)
RUN_START_BYTES = 256  # What it costs to start streaming at a new address.
CONFLICT_BYTES = 1024  # Rows this far apart share too few sets of the first-level cache.
UNPACKED_SLOWDOWN = 0.06  # Of a product that reads its weights as the caller stores them.

# What it costs to start a piece of work, from the smallest up.
LOOP_CYCLES = 5
BLOCK_CYCLES = 20  # A block of sums in registers, or a window of a pooling.
KERNEL_CYCLES = 30
COPY_CYCLES = 100
PATCH_CYCLES = 200  # Of Winograd's algorithm.
TASK_CYCLES = 500
CALL_CYCLES = 1_500  # From XLA to a native kernel.
LAUNCH_CYCLES = 30_000  # Of a whole program, from Python.
WAKE_CYCLES = 60_000  # The work that repays waking one more thread.

# Threads. Whatever decides the order of a sum is planned for these counts, on any machine.
USUAL_WORKERS, MANY_WORKERS = 2, 64
LARGE_CYCLES = 40e6  # A weight gradient with more is cut into tasks for many workers,
PARALLEL_SLACK = 1.02  # and a smaller one as far as the usual workers lose only this much.

# Limits of a task.
MAX_PRIVATE_BYTES, MAX_SHARED_BYTES = 8 << 20, 24 << 20  # Of scratch.
# The longest sums of one pass, so that their weights stay in cache.
CHANNELS_PER_PASS, SLIDING_TERMS_PER_PASS, WINOGRAD_TERMS_PER_PASS = 512, 1024, 128

# Weights that are packed beforehand. All together may take twice their size, and the spare bytes.
LEAST_PACKED_BYTES, SPARE_PACKED_BYTES = 32 << 10, 64 << 20

# XLA's own operations on a CPU at their best, so that a kernel is used only where it surely wins.
XLA_SCALAR_CYCLES = 0.5  # A product or a comparison in one of its plain loops.
XLA_VECTOR_CYCLES, XLA_UNROLLED_TERMS = 0.05, 32  # The same where it unrolls a short window.
XLA_MATRIX_CYCLES = 0.25  # A product in a small matrix product.
XLA_WINDOW_CYCLES, XLA_TAPS_PER_CYCLE = 3, 16  # Of a pooling in its library.
XLA_SCATTER_CYCLES = 3  # For each tap of a gather, or of a maximum's gradient on each axis.
XLA_SUM_CYCLES = XLA_FUNCTION_CYCLES = 1  # What each costs it for a cell, beyond a kernel's cost.
XLA_LONE_MAXIMUM_CYCLES = 8  # For a cell, once its library cannot run a whole softmax.
XLA_LIBRARY_CYCLES, XLA_LIBRARY_PRODUCTS = 100_000, 1 << 19  # To start a large matrix product.
XLA_TRANSPOSE_CYCLES, XLA_PACKING_CYCLES = 1, 0.8  # For each cell.
LAYOUT_CYCLES = 2  # The same, as a rule, for an image's channels.
XLA_SMALL_PRODUCTS = 1 << 15  # With more, its plain loops are slower than its library.

# XLA's formulations against each other, counted in the products of a large matrix product.
XLA_COPY = 24  # A value that is written to memory and read again.
XLA_LOOP = 8  # A product in one of its fused loops.
XLA_CLIFF = 200  # A product in a convolution for which it has no fast library call.
XLA_NARROW = 16  # A matrix product takes as long as one with this many columns.

# The FFT, in the products of a native direct sum: each of the n log n steps of a transform, a
# product of two spectra, and a call.
FFT_STEP, FFT_PRODUCT, FFT_CALL = 13, 16, 2_500_000


def packing_budget(weight_bytes: int) -> int:
    return 2 * weight_bytes + SPARE_PACKED_BYTES
