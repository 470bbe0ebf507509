"""Stand-ins for CUDA-only packages. Each is imported under the name of the package that it serves."""
