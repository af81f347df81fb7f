"""Find a preset, and apply it."""
