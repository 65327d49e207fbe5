# NVIDIA's TensorRT, which skipless does not run. It takes INT8 only with zero points of 0.
format_version: 1
opset: 20
symmetric_int8: true
