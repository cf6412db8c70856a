"""`Predictor`: from a text to its answer, passages and flags. No torch."""
