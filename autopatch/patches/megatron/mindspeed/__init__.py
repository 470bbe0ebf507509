"""Runs a Megatron program whose command line has MindSpeed's flags."""
