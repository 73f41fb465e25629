# Flow matching with a DiT on Fashion-MNIST; under 20 minutes on a CPU
task: diffusion
data:
  path: fashion-mnist
  holdout: 512
model:
  architecture: dit
  patch: 4
  width: 64
  depth: 4
  heads: 2
loss:
  objective: flow
  logit_mean: -0.4
  logit_std: 1.2
  label_dropout: 0.1
optimizer:
  name: muon
  lr: 0.01
  betas: [0.9, 0.99]
schedule:
  kind: linear
  warmup: 8k
train:
  samples: 300k
  batch: 64
sample:
  steps: 8
  # With so few steps, the sweep prefers to stop early.
  sigma_min: 0.15
  sigma_max: 20
sweep:
  budget: 4000
  final_images: 1000
