# A GAN on your images, with small networks: data.path=FOLDER
task: gan
data:
  resolution: 32
  holdout: auto
model:
  generator:
    channels: 64
  discriminator:
    channels: 64
loss:
  r1_gamma: 0.1
optimizer:
  lr: 0.008
train:
  samples: 2M
  batch: 32
plan:
  epochs: 500
  fewest_samples: 100k
