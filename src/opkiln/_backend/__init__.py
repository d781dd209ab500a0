"""Backends, which make and load libraries for a target, and the builders that apply them to an op."""
