"""Small tools. No torch."""
