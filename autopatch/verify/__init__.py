"""Implements ``autopatch verify``, which compares a few training steps with only the needed rules and with all."""
