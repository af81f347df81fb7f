"""Which calls to check or to time: from shapes that a user types, or from a recorded workload."""
