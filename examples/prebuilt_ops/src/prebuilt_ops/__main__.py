"""Runs an op, and says where its kernel came from."""

import numpy as np

from prebuilt_ops import squared_relu

x = np.array([-1, 0, 2, 3], np.float32)
print(squared_relu(x))
print(squared_relu.explain(x))
