# EDM2-M on ImageNet-512 latents; not trained here
recipe: edm2-img512-s
model: {channels: 256, dropout: 0.1}
optimizer: {lr: 0.009}
train: {samples: 2048Mi}
