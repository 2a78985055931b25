"""The target-independent description of contractions: their loop nests and operands."""
