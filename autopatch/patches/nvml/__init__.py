"""Answers NVML's queries for the chosen device."""
