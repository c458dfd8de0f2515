"""The CPU kernel backend: tiled loop nests, compiled through LLVM."""
