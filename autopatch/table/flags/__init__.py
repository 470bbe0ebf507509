"""Reads a Megatron command line that has MindSpeed's flags, by the table in ``rules/mindspeed``. It needs no torch."""
