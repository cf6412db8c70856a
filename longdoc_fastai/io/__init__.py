"""Users' files in, and tables of predictions out. No torch."""
