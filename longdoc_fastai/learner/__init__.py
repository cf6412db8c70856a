"""The learner, its phases, callbacks, resuming and time."""
