# 7x7 tokens for Fashion-MNIST; minutes on a CPU
recipe: tokenizer
data:
  path: fashion-mnist
  resolution: 28
  holdout: 512
model:
  channels: [8, 16, 32]
  blocks: 1
  groups: 4
  codes: 128
  code_dim: 4
loss:
  revive_after: 256
optimizer:
  lr: 0.004
schedule:
  warmup: 512
train:
  samples: 32k
  batch: 16
preview:
  every: 8k
sweep:
  budget: 1500
  final_images: 512
  times: [1]
plan:
  epochs: null
