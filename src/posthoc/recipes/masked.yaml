# MUSE on your images and captions or classes, sized for one GPU: data.path=FOLDER model.tokenizer=RUN
task: masked
data:
  resolution: 64
  holdout: auto
model:
  width: 384
  depth: 8
  heads: 6
optimizer:
  name: adamw
  lr: 0.0004
  betas: [0.9, 0.99]
  weight_decay: 0.03
schedule:
  warmup: 100k
train:
  samples: 10M
  batch: 128
  clip_norm: 1
sample:
  guidance: 2
score:
  every: 1M
plan:
  epochs: 200
  fewest_samples: 50k
