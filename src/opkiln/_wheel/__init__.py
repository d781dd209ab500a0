"""Makes wheels of prebuilt kernels. opkiln._build.prebuilt finds them once they are installed."""
