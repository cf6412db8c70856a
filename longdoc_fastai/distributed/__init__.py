"""Several ranks; knows nothing of text."""
