# Diffusion on your images, sized to the folder or to --minutes: data.path=FOLDER
task: diffusion
data:
  resolution: 32
  holdout: auto
model:
  channels: 32
  multipliers: [1, 2, 2]
  blocks: 1
  attention: [8]
loss:
  preconditioning: gaussian
  whitening: 0.5
  log_sigma_mean: -0.6
  log_sigma_std: 1.3
  label_dropout: 0.1
optimizer:
  lr: 0.03
  betas: [0.9, 0.99]
schedule:
  kind: wsd
  warmup: 2k
  decay_share: 0.6
train:
  samples: 500k
  batch: 32
sample:
  solver: dpm++
  steps: 10
  sigma_min: 0.03
  sigma_max: 20
  rho: 5
sweep:
  budget: 8000
  time_limit: 5m
  final_images: 500
plan:
  epochs: 150
  most_epochs: 600
  fewest_samples: 8k
  quickest_precision: true
  sizes:
    - keys:
        model.fold: 2
        model.inner_guide: true
        model.multipliers: [1, 2]
        model.attention: []
        model.head_channels: 32
        loss.augment.mirror: true
        optimizer.name: muon
        optimizer.lr: 0.07
    - from_samples: 250k
      keys: {model.channels: 48, train.batch: 64, optimizer.lr: 0.06}
    - from_samples: 500k
      keys: {model.channels: 64, optimizer.lr: 0.05}
    - from_samples: 1500k
      keys: {model.channels: 128, model.blocks: 2, train.batch: 128, optimizer.lr: 0.03, schedule.warmup: 20k}
    - from_samples: 6M
      keys: {model.fold: 1, model.multipliers: [1, 2, 2], model.dropout: 0.1, train.batch: 256, optimizer.lr: 0.02}
