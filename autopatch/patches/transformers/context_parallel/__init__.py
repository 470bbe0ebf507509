"""Splits a language model's sequences over ranks. Only its layers see shards: all code around them sees the whole."""

RULE = "context-parallel-transformers.split"
