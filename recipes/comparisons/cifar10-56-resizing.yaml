# Plain students of a trained ResNet-56 at half its MACs, with each resizing method. Run it with --weights FILE.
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
  - {name: 0.5× none, budget: 0.5, methods: residual-distillation}
  - {name: 0.5× neural-rejuvenation, budget: 0.5, methods: [residual-distillation, neural-rejuvenation]}
  - {name: 0.5× network-slimming, budget: 0.5, methods: [residual-distillation, network-slimming]}
  - {name: 0.5× morphnet, budget: 0.5, methods: [residual-distillation, morphnet]}
  - {name: 0.5× l1-pruning, budget: 0.5, methods: [residual-distillation, l1-pruning]}
  - {name: 0.5× random-out, budget: 0.5, methods: [residual-distillation, random-out]}
