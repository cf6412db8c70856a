"""A trained model on its way out: the saved folder, its card, the ONNX export and the server."""
