"""Runs the launch scripts of Megatron-LM and MindSpeed under autopatch. ``run`` is the command."""
