"""JAX's two small teaching libraries, on which many published programs are built."""
