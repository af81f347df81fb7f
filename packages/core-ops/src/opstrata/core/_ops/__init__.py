"""`@op`, the object that it returns, and how to look one up."""
