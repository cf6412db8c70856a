"""From a text to its answer and evidence, and the saved folder. Only its back end imports torch."""
