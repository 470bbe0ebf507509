"""Runs bfloat16 and float16 operators on a CPU through float32, and rounds each result once, as a GPU does.

These functions take the arguments of aten operators and run below autograd. Their float32 copies last for one call.
"""
