"""One op as torch knows it, and the table of all ops."""
