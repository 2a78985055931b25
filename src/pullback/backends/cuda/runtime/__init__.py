"""Launch kernels and call NVIDIA's libraries."""
