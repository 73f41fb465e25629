# Endless 12x12 clips, such as those of benchmarks/data_sets/landscapes.py; under 25 minutes on a CPU: data.path=FOLDER
task: long-video
data:
  resolution: 12
  frames: 32
  labels: false
model:
  generator:
    noise: {channels: 8, filters: 4, shortest: 96, longest: 512}
    style_dim: 64
    style_gain: 0.6
    slow_colors: true
    temporal: [48, 32, 32, 16]
    spatial: [16]
    enlarging: [1, 3]
  pyramid: {channels: 32, blocks: 1}
loss:
  r1_gamma: 0.3
  augment: {color: 0, shift: 0, cutout: 0, stretch: 0}
optimizer:
  lr: 0.015
schedule:
  kind: cosine
  final: 0.2
train:
  samples: 24k
  batch: 4
preview:
  count: 16
sweep:
  budget: 3000
