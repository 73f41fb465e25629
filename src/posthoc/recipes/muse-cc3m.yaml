# MUSE-Pytorch's CC3M text model, not trained here: data.path=SHARDS model.tokenizer=VQGAN
recipe: muse-imagenet
data:
  flip: false
model:
  condition: text
  width: 1152
  depth: 28
  heads: 16
  text_encoder: laion/CLIP-ViT-bigG-14-laion2B-39B-b160k
  text_length: 77
  truncate_text: true
  cache_text: false
optimizer:
  lr: 0.0002
train:
  samples: 583680k  # 285,000 steps
  activation_checkpointing: true
sample:
  steps: 18
  guidance: 11
score:
  final_images: 30k
sweep:
  final_images: 30k
  guidance: [4, 8, 11, 15]
