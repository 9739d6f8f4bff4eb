"""Support for the schedules and kernels: records, argument checks, matmuls, memory and private torch APIs."""
