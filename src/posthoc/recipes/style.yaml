# A StyleDrop adapter from a few captioned images: data.path=FOLDER model.base=RUN model.phrase=TEXT
task: style
data:
  labels: false
  flip: true
optimizer:
  name: adamw
  lr: 0.0003
  betas: [0.99, 0.99]
  weight_decay: 0.03
train:
  samples: 8k
  batch: 8
preview:
  count: 8
sweep:
  budget: 600
  final_images: 64
  stds: [0.05, 0.1, 0.2]
  times: [0.25, 0.5, 1]
  picture_lengths: 3
