"""One file for each family of IR operations. Importing a file registers its rules."""
