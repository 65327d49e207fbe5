seed_everything: 0
trainer:
  max_epochs: 6
  devices: 1
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: residual, save_last: true}
optimizer:
  class_path: AdamW
  init_args: {lr: 3.0e-3}
lr_scheduler:
  class_path: CosineAnnealingLR
  init_args: {T_max: 6}
