"""Finding compilers, running builds, and the cache of their results."""
