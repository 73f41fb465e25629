# Six views at 16 px of the objects from benchmarks/data_sets/objects.py; 10 minutes on a CPU: data.path=FOLDER
task: multi-view
data:
  objects: views
  resolution: 16
  holdout: 200
  background: 127
  transforms:
    - scale_subject: {factor: [0.8, 1]}
    - contour: {width: [0.25, 1.25], probability: 0.5, reference_only: true}
    - composite: {color: random_grey}
model:
  architecture: dit
  patch: 4
  width: 96
  depth: 4
  heads: 3
loss:
  objective: flow
  prediction: x
  logit_mean: 1.0
optimizer:
  name: muon
  lr: 0.005
  betas: [0.9, 0.99]
schedule:
  kind: linear
  warmup: 500
train:
  samples: 48k
  batch: 24
  clip_norm: 0.5
sample:
  steps: 8
  sigma_min: 0.05
  sigma_max: 40
sweep:
  budget: 2000
  final_images: 200
