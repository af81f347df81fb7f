"""What to measure: shapes, models and recorded workloads, and the cases that they come to."""
