"""SPMD compilation: lowers a global graph to the local graph of this process."""
