"""Choose the cases for one kernel in one dtype and format."""
