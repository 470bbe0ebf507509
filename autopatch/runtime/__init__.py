"""Joins the engine to the table, the device and ``--check``: start-up, the Python interface and the report."""
