# Coordinate maps for the views of `objects`; 5 minutes on a CPU: data.path=FOLDER
recipe: objects
data:
  objects: maps
  transforms:
    - composite: {color: random_grey}
train:
  samples: 24k
