"""The word and sentence scorers, and the blend. Torch only to fit."""
