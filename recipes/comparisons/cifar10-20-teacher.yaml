# The baselines from a trained ResNet-20. Run it with --weights FILE.
format_version: 1
model: cifar_resnet20
data: cifar10
steps: 1000
batch_size: 64
curve_points: 3
teacher: {}
init: teacher
rows:
  - methods: cut
  - {methods: residual-distillation, seeds: [0, 1, 2]}
  - {name: residual-distillation without tails, methods: {residual-distillation: {feed_tails: false}}, seeds: [0, 1, 2]}
  - {methods: lit, seeds: [0, 1, 2]}
  - methods: kd
  - methods: {dirac: {published: true}}
  - methods: {repvgg: {published: true}}
  - methods: published-phase-out
  - methods: tailor
  - methods: [dirac, kd]
  - {methods: [repvgg, residual-distillation], seeds: [0, 1, 2]}
  - methods: [published-phase-out, residual-distillation]
