# A student of 4 network calls from a denoising model: model.teacher=RUN
task: distill
data:
  holdout: 0
optimizer:
  betas: [0.9, 0.99]
schedule:
  kind: linear
  warmup: 1k
train:
  samples: 100k
  batch: 32
sweep:
  budget: 2000
  times: [1]
  final_images: 500
plan:
  in_proportion: [loss.pairs]
