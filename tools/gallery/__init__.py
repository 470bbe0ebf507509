"""Runs training programs that others wrote under autopatch, and compares them with stock. See docs/gallery.md."""
