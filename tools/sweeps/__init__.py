"""Sweeps over every causal-LM type of transformers, which write the tables in docs/."""
