"""The word scorer: n-grams of token ids, their scores, and the blend with the encoder's. No torch."""
