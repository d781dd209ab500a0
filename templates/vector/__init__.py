"""The vector family: one kernel body over a small header of SIMD operations."""
