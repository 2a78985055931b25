"""Programs with a C calling convention, which need neither Python nor pullback's runtime."""
