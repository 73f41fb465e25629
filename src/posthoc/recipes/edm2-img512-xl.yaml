# EDM2-XL on ImageNet-512 latents; not trained here
recipe: edm2-img512-s
model: {channels: 384, dropout: 0.1}
optimizer: {lr: 0.007}
train: {samples: 1280Mi}
