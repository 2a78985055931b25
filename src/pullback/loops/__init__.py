"""The loop IR, the compiler's lowest level, and its compilation by LLVM."""
