# The whole U-Net or transformer of a diffusers pipeline: model.base=NAME data.path=FOLDER
recipe: finetune
model:
  lora: null
train:
  samples: 16384
snapshot:
  # Each time stores two float32 copies of the network.
  every: 2048
sweep:
  # A sweep by likeness would keep a copy of the network for each finalist.
  metric: loss
