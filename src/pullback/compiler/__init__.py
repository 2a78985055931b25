"""The target-independent compiler: graph rewrites, fusion and buffer assignment."""
