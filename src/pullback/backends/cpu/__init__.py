"""The CPU backend: its pass pipeline, tiling, contractions and code generation."""
