"""Implements the ``autopatch`` command."""
