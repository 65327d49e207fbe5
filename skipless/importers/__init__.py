"""ONNX and TFLite files as torch.fx networks."""
