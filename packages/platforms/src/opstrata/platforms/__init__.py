"""What hardware is this: lazy, fork-safe platform facts for torch programs."""
