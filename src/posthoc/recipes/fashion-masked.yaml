# Text-conditioned MUSE on Fashion-MNIST; minutes on a CPU: model.tokenizer=RUN
recipe: masked
data:
  path: fashion-mnist
  resolution: 28
  holdout: 0
  captions: "a {class}"
model:
  width: 64
  depth: 4
  heads: 4
  dropout: 0
  text_encoder: google-t5/t5-small
  text_length: 12
optimizer:
  lr: 0.003
schedule:
  kind: inverse_sqrt
  warmup: 2k
  decay_start: 32k
train:
  samples: 160k
  batch: 32
sample:
  steps: 8
preview:
  every: 32k
score:
  every: 32k
  images: 200
  final_images: 400
sweep:
  budget: 3000
  final_images: 500
  times: [1]
plan:
  epochs: null
