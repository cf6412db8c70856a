"""Early errors, whole-file writes and progress bars. No torch."""
