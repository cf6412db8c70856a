"""Users' files in and out. It is imported when a file is first read."""
