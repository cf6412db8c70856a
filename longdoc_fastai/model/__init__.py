"""The encoder, the two passes and the heads, in plain PyTorch. No fastai."""
