"""Fixes for datasets."""
