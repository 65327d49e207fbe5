# Rockchip's rknn-toolkit2, which skipless does not run. From its RKNNToolKit2_OP_Support documents: the operators of
# 2.3.0 that CNNs use, and the NPU's limits of 1.4.0.
format_version: 1
opset: 19
operators: [Add, AveragePool, BatchNormalization, Cast, Clip, Concat, Conv, ConvTranspose, Div, Dropout, Elu, Erf,
  Flatten, Gemm, GlobalAveragePool, GlobalMaxPool, HardSigmoid, HardSwish, Identity, LeakyRelu, MatMul, Max, MaxPool,
  Min, Mish, Mul, Pad, PRelu, ReduceMean, Relu, Reshape, Resize, Sigmoid, Slice, Softmax, Softplus, Split, Squeeze, Sub,
  Tanh, Transpose, Unsqueeze]
limits:
  AveragePool: {channels: 8192, strides: 8, pads: 7, ceil_mode: 0}
  Conv: {kernel_shape: 31, strides: 7, pads: 15}
  ConvTranspose: {kernel_shape: 31, strides: [2, 4, 8], pads: 15}
  GlobalAveragePool: {kernel_shape: 343}
  GlobalMaxPool: {kernel_shape: 343}
  MaxPool: {channels: 8192, strides: 8, pads: 7, ceil_mode: 0, dilations: 1}
  Pad: {mode: [constant]}
  Resize: {mode: [nearest, linear]}
  Slice: {steps: 1}
channel_step: 16
