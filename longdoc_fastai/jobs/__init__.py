"""Whole jobs, for Python and the command line alike."""
