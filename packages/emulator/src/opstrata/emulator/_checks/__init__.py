"""Turn what the machine saw into faults and hazards. The checks of each access are native."""
