"""Runs float32 products and attention on oneDNN, for processors on which it beats MKL, the library that torch calls.

These functions take the arguments of aten operators and run below autograd. Shapes decide which library runs, and no
timing does, so a run repeats bit for bit.
"""
