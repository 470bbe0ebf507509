"""Reads rule files and options into the table of rules. It patches nothing."""
