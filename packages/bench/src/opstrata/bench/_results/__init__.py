"""What was measured: the records, their tables and charts, and the comparison of two runs."""
