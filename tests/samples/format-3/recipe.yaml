format_version: 1
model: train
data: digits
steps: 10
teacher: {}
init: teacher
optimiser: {name: adamw, lr: 1e-3}
rows:
  - methods: [residual-distillation, {phase-out: {per: channel}}]
