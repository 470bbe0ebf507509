"""Implements ``autopatch doctor``, which checks that every rule fits the installed libraries, without training."""
