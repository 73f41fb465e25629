# An unconditional GAN on Fashion-MNIST; under 20 minutes on a CPU
task: gan
data:
  path: fashion-mnist
  labels: false
optimizer:
  lr: 0.015
train:
  samples: 400k
  batch: 32
