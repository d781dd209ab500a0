"""The op language: annotations, traced values, and the tracer."""
