# Enlarge your images four times, from 16x16 to 64x64: data.path=FOLDER
task: diffusion
data:
  resolution: 64
  labels: false
  holdout: auto
  source:
    shrink: 4
model:
  channels: 32
  multipliers: [1, 2, 2]
  blocks: 1
  attention: []
loss:
  preconditioning: gaussian
  whitening: 0.5
  # The source settles the coarse shapes, which leaves the lower noise levels to learn.
  log_sigma_mean: -1.0
  log_sigma_std: 1.2
  corruption: {zoom: 0, unequal_zoom: 0, rotation: 0, shift: 0, noise: 0.05}
optimizer:
  lr: 0.03
  betas: [0.9, 0.99]
schedule:
  kind: wsd
  warmup: 2k
  decay_share: 0.6
train:
  samples: 300k
  batch: 32
sample:
  solver: dpm++
  steps: 10
  sigma_min: 0.02
  sigma_max: 20
sweep:
  budget: 4000
  time_limit: 5m
  final_images: 500
plan:
  epochs: 100
  most_epochs: 600
  fewest_samples: 8k
  quickest_precision: true
  sizes:
    - keys:
        model.fold: 2
        model.inner_guide: true
        model.multipliers: [1, 2]
        model.head_channels: 32
        loss.augment.mirror: true
        optimizer.name: muon
        optimizer.lr: 0.07
    - from_samples: 250k
      keys: {model.channels: 48, optimizer.lr: 0.06}
    - from_samples: 500k
      keys: {model.channels: 64, train.batch: 64, optimizer.lr: 0.05}
    - from_samples: 1500k
      keys: {model.channels: 128, model.blocks: 2, train.batch: 128, optimizer.lr: 0.03, schedule.warmup: 20k}
