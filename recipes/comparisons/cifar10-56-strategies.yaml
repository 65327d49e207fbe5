# The four strategies from a trained ResNet-56, as they run by default. Run it with --weights FILE.
format_version: 1
model: cifar_resnet56
data: cifar10
steps: 300
batch_size: 64
held_out: 2000
curve_points: 1
teacher: {}
init: teacher
rows:
  - methods: residual-distillation
  - methods: dirac
  - methods: repvgg
  - methods: phase-out
