VERSION = "0.1.0"
ABI_VERSION = 1  # of templates/abi.h, and the order of buffers in _graph/buffers.py
