"""Finds the device and checks the world size, without importing torch before the script does."""
