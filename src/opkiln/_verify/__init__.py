"""Tries kernels on made-up calls, and compares them with the float64 reference."""
