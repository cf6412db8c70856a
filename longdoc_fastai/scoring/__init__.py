"""The scorers beside the encoder, and the blend. Torch only to fit."""
