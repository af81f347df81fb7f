"""Start an emulation, hand it to child processes, and report what it showed."""
