"""Fixes for torchvision."""
