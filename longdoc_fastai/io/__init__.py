"""Users' files in and out. No torch."""
