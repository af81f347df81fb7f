"""What engines call: their registration helpers, `CustomOp`, and partitioning."""
