"""Softmax regression on the layer's kernels. `solve.py` runs the training, and `job.py` adds the run directory."""
