"""Run a lowered kernel on the native machine, whose C++ is in the folders here."""
