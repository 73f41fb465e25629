# LoRA on a diffusers pipeline: model.base=NAME data.path=FOLDER
task: finetune
data:
  labels: false
  holdout: 0.15
model:
  lora:
    rank: 8
optimizer:
  name: adamw
  weight_decay: 0.01
schedule:
  warmup: 64
train:
  samples: 4096
  batch: 4
  clip_norm: 1.0
snapshot:
  # Fine-tuning moves the weights by little more than 16 bits resolve.
  dtype: float32
preview:
  count: 4
sweep:
  metric: likeness
  # The rest is for metric=loss or mmd.
  stds: [0.02, 0.05, 0.1, 0.15, 0.25]
  times: [0.25, 0.5, 0.75, 1]
  budget: 2000
  final_images: 256
  pictures: 4
  picture_lengths: 3
