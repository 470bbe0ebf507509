"""Holds the one module of torch_npu that autopatch serves."""
