"""From a text to its tokens and chunks, and the token cache. No torch."""
