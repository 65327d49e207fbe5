format_version: 1
opset: 17
operators: [Conv, Relu, BatchNormalization, GlobalAveragePool, Flatten, Gemm]
channel_step: 2
sram_kib: 64
