"""Check the contenders of each case, and time those that are right."""
