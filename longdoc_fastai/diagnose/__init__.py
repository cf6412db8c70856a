"""What a fit will cost, and on which machine."""
