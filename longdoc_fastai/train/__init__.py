"""The optimizer, the step, the warm-up of `fine_tune`, planning and resuming."""
