# The SRAM is the system's, not the NPU's: copy this file and give your chip's.
format_version: 1
opset: 20
operators: [Add, AveragePool, BatchNormalization, Cast, Clip, Concat, Conv, ConvTranspose, DepthToSpace, Div, Dropout, Erf,
  Flatten, Gelu, Gemm, GlobalAveragePool, HardSigmoid, HardSwish, Identity, LeakyRelu, MatMul, MaxPool, Mul, Pad, PRelu,
  ReduceMean, Relu, Reshape, Resize, Sigmoid, Slice, Softmax, Split, Squeeze, Sub, Tanh, Transpose, Unsqueeze]
channel_step: 8
width_step: 32
sram_kib: 2048
rewrites: [split-pool]
vela: {accelerator: ethos-u85-256, system_config: Ethos_U85_SYS_DRAM_Mid, memory_mode: Shared_Sram}
