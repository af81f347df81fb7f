"""Find the fastest right kernel for each op, format and range of token counts."""
