# CRM's first stage, from a picture to its object's six views: data.path=FOLDER
task: multi-view
data:
  objects: views
  resolution: 64
  holdout: 0.02
  background: 127
  transforms:
    - scale_subject: {factor: [0.475, 0.95]}
    - contour: {width: [0.25, 1.5], probability: 0.5, reference_only: true}
    - composite: {color: random_grey}
model:
  architecture: dit
  patch: 4
  width: 256
  depth: 8
  heads: 4
loss:
  objective: flow
  prediction: x
  logit_mean: 1.0
  source_dropout: 0.1
optimizer:
  name: muon
  lr: 0.002
  betas: [0.9, 0.99]
schedule:
  kind: wsd
  warmup: 4k
train:
  samples: 1M
  batch: 32
  clip_norm: 0.5
sample:
  steps: 10
  sigma_min: 0.02
  sigma_max: 40
sweep:
  budget: 4000
  time_limit: 5m
  final_images: 500
plan:
  epochs: 300
  fewest_samples: 48k
