# The default distillation step and the strategies, beside ordinary steps of the plain and the residual network.
format_version: 1
model: cifar_resnet20
data: cifar10
steps: 80
batch_size: 64
held_out: 64
curve_points: 1
teacher: {}
rows:
  - {name: residual, optimiser: {name: adamw, lr: 5.0e-3}}
  - {name: plain, methods: cut}
  - {name: default, methods: residual-distillation, init: teacher, optimiser: {name: muon, lr: 1.0e-3}}
  - methods: dirac
  - methods: phase-out
  - methods: merged-repvgg
  - methods: repvgg
