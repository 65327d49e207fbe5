# Operators that nearly every NPU tool chain takes.
format_version: 1
opset: 20
operators: [Add, AveragePool, BatchNormalization, Cast, Clip, Concat, Conv, Flatten, Gemm, GlobalAveragePool, MatMul,
  MaxPool, Mul, Pad, Relu, Reshape, Sigmoid, Slice, Softmax, Sub, Transpose]
