"""What the reference makes of a call, and how far a right kernel may be from that."""
