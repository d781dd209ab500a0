"""Kernel skeletons and the headers that they include, one folder for each family of chips."""
