"""What a fit adds to fastai's loop."""
