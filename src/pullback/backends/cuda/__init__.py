"""The backend for NVIDIA GPUs. It shares the graph, stage and expression IRs with the CPU backend.

`schedule/` binds iterations to threads, `codegen/` emits the loop IR, and `runtime/` launches it.
"""
