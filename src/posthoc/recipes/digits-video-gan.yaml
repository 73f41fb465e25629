# A video GAN on the clips of benchmarks/data_sets/moving_digits.py; under 30 minutes on a CPU: data.path=FOLDER
task: video-gan
data:
  resolution: 32
  channels: 1
  frames: 8
model:
  generator:
    channels: 16
loss:
  augment: {color: 0, shift: 0.06, cutout: 0, stretch: 0}
optimizer:
  lr: 0.015
networks:
  generator:
    optimizer:
      lr: 0.007
      groups:
        # Digits are rigid. At the full rate the motion signals learn to turn one into another.
        - {match: from_motion, lr: 0.0005}
schedule:
  kind: cosine
  final: 0.3
train:
  samples: 100k
  batch: 8
