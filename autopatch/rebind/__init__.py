"""Replaces an object wherever a running program refers to it, and can put it back. It knows no rules."""
