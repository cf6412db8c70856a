"""What `fine_tune` does around its fits."""
