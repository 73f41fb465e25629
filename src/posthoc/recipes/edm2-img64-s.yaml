# EDM2-S on ImageNet-64 pixels; not trained here
recipe: edm2-img512-s
data: {resolution: 64}
model: {vae: null}
loss: {log_sigma_mean: -0.8, log_sigma_std: 1.6}
schedule: {decay_start: 71680k}  # 35,000 batches
train: {samples: 1024Mi}
