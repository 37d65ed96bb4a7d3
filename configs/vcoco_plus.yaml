base: vcoco
images: {short_side: 640, long_side: 1066}
model:
  init: facebook/detr-resnet-50
  detector: {kind: detr, hidden: 2048, pool_size: 2, nms_iou: 0.5}
  hidden: 128
  interaction: attention
train:
  steps: 2000
  batch_size: 32
  optimizer: adamw
  learning_rate: 0.001
  warmup_steps: 100
  decay: cosine
  weight_decay: 0.05
  freeze: [detector]
  sampling: {source: detections, persons: 3, objects: 20}
inference:
  sigma: null
