"""Benchmarks of what people deploy today, compiled from PyTorch."""
