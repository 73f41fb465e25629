# Enlarge Fashion-MNIST from 7x7 to 28x28; under 20 minutes on a CPU
task: diffusion
data:
  path: fashion-mnist
  labels: false
  holdout: 512
  source:
    shrink: 4
model:
  channels: 16
  multipliers: [1, 2, 2]
  blocks: 0
  attention: []
loss:
  # The source settles the coarse shapes, which leaves the lower noise levels to learn.
  log_sigma_mean: -1.0
  log_sigma_std: 1.2
  corruption: {zoom: 0, unequal_zoom: 0, rotation: 0, shift: 0, noise: 0.05}
optimizer:
  lr: 0.05
  betas: [0.9, 0.99]
schedule:
  kind: inverse_sqrt
  warmup: 2k
  decay_start: 16k
train:
  samples: 96k
  batch: 32
sample:
  steps: 6
  sigma_min: 0.05
  sigma_max: 10
sweep:
  budget: 3000
  final_images: 500
