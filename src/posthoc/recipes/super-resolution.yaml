# Enlarge your images four times, from 16x16 to 64x64: data.path=FOLDER
task: diffusion
data:
  resolution: 64
  labels: false
  holdout: 0.1
  source:
    shrink: 4
model:
  channels: 32
  multipliers: [1, 2, 2]
  blocks: 1
  attention: []
loss:
  # The source settles the coarse shapes, which leaves the lower noise levels to learn.
  log_sigma_mean: -1.0
  log_sigma_std: 1.2
  corruption: {zoom: 0, unequal_zoom: 0, rotation: 0, shift: 0, noise: 0.05}
optimizer:
  lr: 0.03
  betas: [0.9, 0.99]
schedule:
  kind: inverse_sqrt
  warmup: 4k
  decay_start: 64k
train:
  samples: 300k
  batch: 32
sample:
  steps: 8
  sigma_min: 0.02
  sigma_max: 20
sweep:
  budget: 4000
  time_limit: 5m
  final_images: 500
