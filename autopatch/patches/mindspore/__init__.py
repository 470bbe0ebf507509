"""Fixes for MindSpore, by itself or under an adapter."""
