# Flow matching on your images, with a small DiT: data.path=FOLDER
task: diffusion
data:
  resolution: 32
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
