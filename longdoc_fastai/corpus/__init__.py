"""What is asked, of which documents; the split and the folds. No torch."""
