# EDM2 diffusion on your images, with a small network: data.path=FOLDER
task: diffusion
data:
  resolution: 32
model:
  channels: 32
  multipliers: [1, 2, 2]
  blocks: 1
  attention: [8]
  dropout: 0.1
loss:
  log_sigma_mean: -0.6
  log_sigma_std: 1.3
  label_dropout: 0.1
optimizer:
  lr: 0.03
  betas: [0.9, 0.99]
schedule:
  kind: inverse_sqrt
  warmup: 4k
  decay_start: 64k
train:
  samples: 500k
  batch: 64
sample:
  steps: 10
  sigma_min: 0.02
  sigma_max: 40
sweep:
  budget: 8000
  time_limit: 5m
  final_images: 500
