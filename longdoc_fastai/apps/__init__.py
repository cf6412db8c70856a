"""The estimator and the server."""
