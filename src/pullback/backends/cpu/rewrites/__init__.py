"""Graph rewrites that are specific to the CPU."""
