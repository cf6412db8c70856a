"""Text to tokens, chunks and sentences. No torch."""
