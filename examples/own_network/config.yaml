task: diffusion
data:
  path: digits
networks:
  denoiser:
    target: network.py:ResidualMLP
    params: {width: 256, depth: 3}
optimizer:
  name: adamw
  lr: 2e-3
  weight_decay: 0.01
  groups:
    - {match: bias, weight_decay: 0}
schedule: {kind: cosine, warmup: 10k, final: 0.1}
train: {samples: 500k, batch: 128}
sample: {steps: 12, sigma_max: 20}
