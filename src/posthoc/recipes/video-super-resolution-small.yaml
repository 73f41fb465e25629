# Enlarges 12x12 clips, such as those of benchmarks/data_sets/landscapes.py; under 25 minutes on a CPU: data.path=FOLDER
task: video-super-resolution
data:
  resolution: 48
  frames: 6
  labels: false
  holdout: 0.1
  source: {shrink: 4}
model:
  latent_dim: 16
  context: 2
  generator: {widths: [48, 32, 16, 16], style_dim: 32, margin: 0, alias_free: false, residual: true}
  discriminator: {channels: [16, 32, 48, 64]}
loss:
  adaptive: true
  r1_gamma: 0.1
  source_dropout: 0.5
  pixel: 100
  flicker: 300
  # A short first stage draws soft edges. Warps would move the source off the pixels that it is compared with.
  corruption: {blur: 0.6, noise: 0.04, zoom: 0, unequal_zoom: 0, rotation: 0, shift: 0}
optimizer:
  lr: 0.01
schedule:
  kind: cosine
  final: 0.2
train:
  samples: 32k
  batch: 8
sweep:
  budget: 800
  screen_images: 32
  final_images: 100
  reference_images: 200
