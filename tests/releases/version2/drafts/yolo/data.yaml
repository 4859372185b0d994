# Model-labelled drafts from `multibox label`: see MODEL_LABELLED.md.
train: images
names:
  0: circle
  1: square
  2: triangle
