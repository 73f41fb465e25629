# CRM's second stage, from six views to their coordinate maps: data.path=FOLDER
recipe: multi-view
data:
  objects: maps
  references: [0, 1, 3, 4]
  transforms:
    - scale_subject: {factor: 0.95}
    - composite: {color: random_grey}
