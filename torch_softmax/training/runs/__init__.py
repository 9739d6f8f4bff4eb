"""The run directory, and the callbacks that write a run's model, checkpoints, TensorBoard events and progress bar."""
