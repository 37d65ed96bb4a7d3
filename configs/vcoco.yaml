# The paper's recipe for V-COCO, with the RPN on the shared backbone.
#   hoi-jax train vcoco data.root=v-coco model.init=runs/detector --out runs/vcoco
data:
  train: trainval
  val: test
images: {short_side: 800, long_side: 1333}
model:
  density: gaussian
  interaction: sum
train:
  steps: 13000
  batch_size: 16
  optimizer: sgd
  learning_rate: 0.001
  decay: [0.76923]  # after 10,000 steps
  momentum: 0.9
  weight_decay: 0.0001
  freeze: [detector/backbone/stem, detector/backbone/res2]
  sampling: {boxes: 64, persons: 16}
  loss_weights: {action: 2}
inference:
  sigma: 0.3
