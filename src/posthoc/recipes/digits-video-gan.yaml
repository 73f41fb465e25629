# A video GAN on the clips of benchmarks/moving_digits.py; under 30 minutes on a CPU: data.path=FOLDER
task: video-gan
data:
  resolution: 32
  channels: 1
  frames: 8
model:
  generator:
    channels: 16
  discriminator:
    channels: 16
optimizer:
  lr: 0.015
train:
  samples: 100k
  batch: 16
