# Nine residual networks of about 4 M parameters under equal conditions, after takedarts (2017).
# Unlike there, 5,000 training images are held out for the curves. Each network is then made plain at its own cost.
format_version: 1
data: cifar10
mean: 0
std: 1
batch_size: 128
epochs: 300
optimiser: {name: sgd, lr: 0.1, momentum: 0.9, nesterov: false, weight_decay: 1.0e-4, schedule: steps, milestones: [0.5, 0.75]}
seeds: [0, 1, 2]
plain_budget: 1
small: {narrower: 0.25, input_size: 16, epochs: 3, seeds: 0, held_out: 1000, curve_points: 2}
model: &shared {family: resnet, order: single-relu, downsampling: pool, head_norm: false}
rows:
  - {name: "ResNet k=1, depth 248", model: {<<: *shared, depth: 248}}
  - {name: "ResNet k=2, depth 62", model: {<<: *shared, depth: 62, width: 2}}
  - {name: "ResNet k=4, depth 20", model: {<<: *shared, depth: 20, width: 4}}
  - {name: "PyramidNet α=84, depth 116", model: {<<: *shared, depth: 116, widths: additive, alpha: 84}}
  - {name: "PyramidNet α=200, depth 26", model: {<<: *shared, depth: 26, widths: additive, alpha: 200}}
  - {name: "DenseNet k=12, depth 74", model: {<<: *shared, depth: 74, block: dense, growth: 12, order: pre-activation-bn}}
  - {name: "ResNeXt 4×16d, depth 101", model: {<<: *shared, depth: 101, block: resnext, width: 4, expansion: 1, groups: 4}}
  - {name: "ResNeXt 2×32d, depth 65", model: {<<: *shared, depth: 65, block: resnext, width: 4, expansion: 1, groups: 2}}
  - {name: "Shake-Shake, depth 32", model: {<<: *shared, depth: 32, block: shake-shake, width: 2, shake: coin}}
