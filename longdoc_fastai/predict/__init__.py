"""From a text to its answers, passages and flags. No torch."""
