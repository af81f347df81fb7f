"""An op's name, parameters and results."""
