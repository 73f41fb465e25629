# A style for the fashion-masked model; a minute on a CPU: data.path=FOLDER model.base=RUN
# It has no phrase: that base has read only ten captions, and other words mislead it.
recipe: style
model:
  rank: 4
optimizer:
  lr: 0.003
  betas: [0.9, 0.99]
train:
  samples: 3200
preview:
  every: 1600
sample:
  guidance: 4
  prompts: [a Trouser, a Pullover, a Coat, a Bag]
