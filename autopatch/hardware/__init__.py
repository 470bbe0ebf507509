"""Finds the device and checks the ranks, without importing torch before the script does."""
