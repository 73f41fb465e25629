# A video GAN on your clips, with small networks: data.path=FOLDER
task: video-gan
data:
  resolution: 32
  holdout: auto
loss:
  r1_gamma: 0.1
optimizer:
  lr: 0.008
train:
  samples: 1M
  batch: 16
plan:
  epochs: 500
  fewest_samples: 100k
