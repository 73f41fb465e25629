# Flow matching on your images, with a small DiT: data.path=FOLDER
task: diffusion
data:
  resolution: 32
  holdout: auto
model:
  architecture: dit
  patch: 4
  width: 128
  depth: 6
  heads: 4
loss:
  objective: flow
  logit_mean: -0.4
  logit_std: 1.2
  label_dropout: 0.1
optimizer:
  name: muon
  lr: 0.005
  betas: [0.9, 0.99]
schedule:
  kind: wsd
  warmup: 8k
train:
  samples: 1M
  batch: 128
sample:
  steps: 10
  sigma_min: 0.08
  sigma_max: 40
sweep:
  budget: 8000
  time_limit: 5m
  final_images: 500
plan:
  epochs: 300
  most_epochs: 1200
  fewest_samples: 32k
  quickest_precision: true
  sizes:
    - keys: {model.width: 64, model.depth: 4, model.heads: 2, train.batch: 64, optimizer.lr: 0.01, loss.augment.mirror: true}
    - from_samples: 400k
      keys: {model.width: 128, model.depth: 6, model.heads: 4, train.batch: 128, optimizer.lr: 0.005}
    - from_samples: 3M
      keys: {model.patch: 2, model.width: 256, model.depth: 8, train.batch: 256, optimizer.lr: 0.002}
