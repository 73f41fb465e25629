# EDM2-XXS on ImageNet-512 latents; not trained here
recipe: edm2-img512-s
model: {channels: 64, dropout: 0}
optimizer: {lr: 0.017}
train: {samples: 2048Mi}
