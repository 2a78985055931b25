"""The target-specific parts of the compiler."""
