# LongVideoGAN's second stage, 36x64 to 144x256, at its published size; not trained here: data.path=FOLDER
task: video-super-resolution
data:
  resolution: 144x256
  frames: 12
  labels: false
  holdout: 0.02
  flip: true
  source: {shrink: 4}
loss:
  adaptive: true
optimizer:
  lr: 0.003
train:
  samples: 8.8M
  batch: 32
  precision: fp16
