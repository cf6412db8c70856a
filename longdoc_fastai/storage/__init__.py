"""The saved folder, the ONNX folder and their migrations. No torch."""
