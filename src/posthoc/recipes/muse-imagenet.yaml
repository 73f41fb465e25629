# MUSE-Pytorch's 102M ImageNet model, not trained here: data.path=FOLDER model.tokenizer=VQGAN
recipe: masked
data:
  resolution: 256
  holdout: 0
  flip: true
model:
  condition: class
  width: 768
  depth: 12
  heads: 12
optimizer:
  betas: [0.99, 0.99]
schedule:
  warmup: 10240k  # 5,000 steps
train:
  samples: 921600k  # 450,000 steps
  batch: 2048
  micro_batch: 128
  precision: bf16
  clip_norm: null
sample:
  steps: 12
  temperature: 4.5
  guidance: 4
score:
  every: 102400k
  images: 10k
  final_images: 50k
sweep:
  features: inception
  reference_images: 50k
  budget: 500k
  final_images: 50k
  batch: 50
plan:
  epochs: null
