"""ONNX files: writing, checking and measuring them."""
