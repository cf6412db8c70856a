"""The estimator, the server and the labelling widget."""
