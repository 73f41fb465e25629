# EDM2-S on ImageNet-512 latents; not trained here
task: diffusion
data: {resolution: 512}
model: {channels: 192, vae: stabilityai/sd-vae-ft-mse}
loss: {log_sigma_mean: -0.4, log_sigma_std: 1.0}
optimizer: {lr: 0.010, betas: [0.9, 0.99]}
schedule: {kind: inverse_sqrt, warmup: 10M, decay_start: 143360k}  # 70,000 batches
train: {samples: 2048Mi, batch: 2048, micro_batch: 32, precision: fp16}
checkpoint: {every: 128Mi}
snapshot: {every: 8Mi}
preview: {every: 8Mi}
log: {every: 128Ki}
sweep: {features: inception, budget: 500k, final_images: 50k, reference_images: 2M}
