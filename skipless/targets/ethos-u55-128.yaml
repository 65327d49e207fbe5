# The SRAM is the system's, not the NPU's: copy this file and give your chip's.
format_version: 1
opset: 20
operators: [Add, AveragePool, BatchNormalization, Cast, Clip, Concat, Conv, Dropout, Flatten, Gemm, GlobalAveragePool,
  HardSigmoid, HardSwish, Identity, MatMul, MaxPool, Mul, Pad, ReduceMean, Relu, Reshape, Sigmoid, Slice, Sub, Tanh,
  Transpose]
channel_step: 8
width_step: 32
sram_kib: 2048
rewrites: [split-pool]
vela: {accelerator: ethos-u55-128, system_config: Ethos_U55_High_End_Embedded, memory_mode: Shared_Sram}
