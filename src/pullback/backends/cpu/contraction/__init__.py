"""Scheduling and code generation of contractions on the CPU."""
