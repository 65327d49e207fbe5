# Plain students of a trained ResNet-56 at its own MACs and at half, with each resizing method. Run it with --weights FILE.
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
  - methods: cut
  - {name: 1.0× none, methods: residual-distillation}
  - {name: 1.0× none with AdamW, methods: residual-distillation, optimiser: &adamw {name: adamw, lr: 1.5e-3}}
  - {name: 1.0× neural-rejuvenation, methods: [residual-distillation, neural-rejuvenation]}
  - {name: 1.0× morphnet, methods: [residual-distillation, morphnet]}
  - {name: 1.0× random-out, methods: [residual-distillation, random-out]}
  - {name: 0.5× none, budget: 0.5, methods: residual-distillation}
  - {name: 0.5× none with AdamW, budget: 0.5, methods: residual-distillation, optimiser: *adamw}
  - {name: 0.5× neural-rejuvenation, budget: 0.5, methods: [residual-distillation, neural-rejuvenation]}
  - {name: 0.5× network-slimming, budget: 0.5, methods: [residual-distillation, network-slimming]}
  - {name: 0.5× morphnet, budget: 0.5, methods: [residual-distillation, morphnet]}
  - {name: 0.5× l1-pruning, budget: 0.5, methods: [residual-distillation, l1-pruning]}
  - {name: 0.5× random-out, budget: 0.5, methods: [residual-distillation, random-out]}
