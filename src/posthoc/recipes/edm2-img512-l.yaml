# EDM2-L on ImageNet-512 latents; not trained here
recipe: edm2-img512-s
model: {channels: 320, dropout: 0.1}
optimizer: {lr: 0.008}
train: {samples: 1792Mi}
