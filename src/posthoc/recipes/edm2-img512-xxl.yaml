# EDM2-XXL on ImageNet-512 latents; not trained here
recipe: edm2-img512-s
model: {channels: 448, dropout: 0.1}
optimizer: {lr: 0.0065}
train: {samples: 896Mi}
