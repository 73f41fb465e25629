# Coordinate maps for the views of `objects`; 10 minutes on a CPU: data.path=FOLDER
recipe: objects
data:
  objects: maps
  transforms:
    - composite: {color: random_grey}
