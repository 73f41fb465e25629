# 4x4 tokens for scikit-learn's digits; seconds on a CPU
recipe: fashion-tokenizer
data:
  path: digits
  resolution: 8
  holdout: 128
model:
  channels: [8, 16]
  codes: 64
train:
  samples: 8k
  batch: 32
preview:
  every: 2k
sweep:
  final_images: 128
