"""Lower loop kernels to the loop IR: vectorization, loop scheduling and task division."""
