# EDM2-XS on ImageNet-512 latents; not trained here
recipe: edm2-img512-s
model: {channels: 128, dropout: 0}
optimizer: {lr: 0.012}
train: {samples: 2048Mi}
