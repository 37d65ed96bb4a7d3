# The whole model at a small size, from scratch, for the generated scenes.
#   hoi-jax demo
base: vcoco
data: {train: train, val: val}
images: {short_side: 96, long_side: 96}
model:
  detector:
    depth: 10
    width: 16
    norm: group
    channels: 32
    hidden: 128
    anchor_size: 12
    pool_size: 5
    proposals: 64
    train_proposals: 64
    detections: 24
  hidden: 128
  persons: 8
train:
  steps: 600
  batch_size: 8
  optimizer: adamw
  learning_rate: 0.002
  warmup_steps: 50
  decay: cosine
  weight_decay: 0.01
  clip_norm: 10
  freeze: []
  sampling: {anchors: 64, boxes: 32, candidates: 24, persons: 4, objects: 4, targets: 2}
