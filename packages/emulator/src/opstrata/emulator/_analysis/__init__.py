"""Judge what the machine and the real compiler have seen, and put it into words."""
