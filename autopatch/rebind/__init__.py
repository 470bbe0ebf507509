"""Replaces an object wherever a running program refers to it, and can undo that. It knows nothing of rules."""
