"""Watching real calls: contracts and observers."""
