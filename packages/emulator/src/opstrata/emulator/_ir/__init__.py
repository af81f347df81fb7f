"""Read Triton's IR, from the generic form in which MLIR can print any operation."""
