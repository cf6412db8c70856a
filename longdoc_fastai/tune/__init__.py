"""What `fine_tune` does around its fits: the word scorer, the blend, and keeping the better model."""
