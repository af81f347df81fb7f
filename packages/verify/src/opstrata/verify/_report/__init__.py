"""What a verification found: the records, their text, and scripts that repeat them."""
