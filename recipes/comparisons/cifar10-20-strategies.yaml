# The four strategies from a trained ResNet-20, as they run by default. Run it with --weights FILE.
format_version: 1
model: cifar_resnet20
data: cifar10
steps: 1000
batch_size: 64
held_out: 2000
curve_points: 1
teacher: {}
init: teacher
rows:
  - methods: cut
  - methods: residual-distillation
  - methods: dirac
  - methods: repvgg
  - methods: phase-out
