# The paper's first stage: Faster R-CNN on COCO from ImageNet weights, without V-COCO's val and test photos.
#   hoi-jax train coco_detector data.root=v-coco/coco --out runs/detector
data:
  train: train2014
  val: val2014
  exclude: [data/splits/vcoco_val.ids, data/splits/vcoco_test.ids]
model:
  init: timm/resnet50.tv_in1k
  branches: false
  detector: {nms_iou: 0.5}
train:  # the FPN paper's schedule
  steps: 80000
  batch_size: 16
  learning_rate: 0.02
  decay: [0.75]
  sampling: {boxes: 512}
  checkpoint_every: 2000
