# All that removing the backbone's skips adds to the project.
trainer:
  callbacks:
    - class_path: skipless.ResidualDistillation
      init_args: {target: backbone, weights: residual/last.ckpt, budget: 1}
    - class_path: ModelCheckpoint
      init_args: {dirpath: plain, save_last: true}
optimizer:
  init_args: {lr: 5.0e-4}
