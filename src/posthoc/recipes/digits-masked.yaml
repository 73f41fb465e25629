# Class-conditional MUSE on the digits; a minute on a CPU: model.tokenizer=RUN
recipe: masked
data:
  path: digits
  resolution: 8
  holdout: 0
model:
  width: 48
  depth: 2
  heads: 2
optimizer:
  lr: 0.003
schedule:
  warmup: 1k
train:
  samples: 32k
  batch: 64
sample:
  steps: 6
score:
  every: 8k
sweep:
  budget: 3000
  final_images: 500
plan:
  epochs: null
