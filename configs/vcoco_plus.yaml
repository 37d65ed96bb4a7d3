# Beyond the paper: a frozen DETR-R50, and attention over the boxes' classes and places.
#   hoi-jax train vcoco_plus data.root=v-coco --out runs/plus
base: vcoco
model:
  init: facebook/detr-resnet-50
  detector: {kind: detr, hidden: 2048, pool_size: 2, nms_iou: 0.5, merge: true}
  hidden: 64
  interaction:
    name: attention
    options: {members: 4, appearance: false, one_target: true, score_power: 2}
train:
  steps: 1500
  batch_size: 32
  optimizer: muon
  learning_rate: 0.002
  warmup_steps: 100
  decay: cosine
  weight_decay: 0.3
  freeze: [detector]
  labels_only_share: 0.875
  sampling: {source: detections, persons: 2, objects: 24}
inference:  # chosen on held-out training photos
  sigma: 5
  targets: 5
  hidden_weight: 0.5
  min_score: 0.21
