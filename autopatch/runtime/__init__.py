"""Connects the patching engine to the rules, the device and ``--check``. It has start-up, the API and the report."""
