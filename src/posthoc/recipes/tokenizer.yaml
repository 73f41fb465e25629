# A VQ tokenizer for your images, sized for one GPU: data.path=FOLDER
task: tokenizer
data:
  resolution: 64
  holdout: 0.02
model:
  channels: [64, 128, 256]
  codes: 1024
optimizer:
  lr: 0.0003
  betas: [0.9, 0.99]
schedule:
  kind: cosine
  warmup: 10k
  final: 0.1
train:
  samples: 2M
  batch: 64
sweep:
  metric: loss
  pictures: 0
plan:
  epochs: 200
  fewest_samples: 50k
