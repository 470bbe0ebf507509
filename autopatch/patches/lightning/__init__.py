"""Patches for Lightning and Fabric, under both of the names that each is installed as."""
