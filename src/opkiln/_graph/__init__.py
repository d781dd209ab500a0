"""The typed graph that an op is traced into, and what can be derived from it without a backend."""
