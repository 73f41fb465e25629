# EDM2 diffusion on your images, sized for one GPU: data.path=FOLDER
task: diffusion
data:
  resolution: 32
model:
  channels: 64
  multipliers: [1, 2, 2]
  blocks: 2
  attention: [8]
  dropout: 0.1
loss:
  log_sigma_mean: -0.8
  log_sigma_std: 1.4
  label_dropout: 0.1
optimizer:
  lr: 0.02
  betas: [0.9, 0.99]
schedule:
  kind: inverse_sqrt
  warmup: 10k
  decay_start: 200k
train:
  samples: 2M
  batch: 64
sample:
  steps: 16
