"""Text to tokens to chunks. No torch."""
