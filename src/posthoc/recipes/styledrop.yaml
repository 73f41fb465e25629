# StyleDrop-PyTorch's settings for the CC3M text model, not trained here: data.path=JSON model.base=MODEL
recipe: style
sample:
  steps: 36
  temperature: 4.5
  guidance: 6
  style_guidance: 3
sweep:
  batch: 16
