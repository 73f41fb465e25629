# LongVideoGAN's first stage at its published size and settings; not trained here: data.path=FOLDER
task: long-video
data:
  resolution: 36x64
  frames: 128
  flip: true
  labels: false
train:
  samples: 6.4M
  batch: 64
  micro_batch: 4
preview:
  count: 4
