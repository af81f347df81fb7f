"""Turn what a piece of work does into the time that a GPU would take for it."""
