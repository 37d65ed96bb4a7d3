# Appendix B: frozen, jittered detections, labelled by overlap, with no detector loss.
#   hoi-jax train hico_det data.root=hico_20160224_det model.init=runs/detector --out runs/hico
data:
  train: train
  val: test
model:
  frozen_copy: detections
  interaction: {name: sum, options: {dropout: 0.5}}
train:
  steps: 80000
  learning_rate: 0.001
  decay: [0.75]
  sampling: {source: detections, jitters: 4}
  loss_weights: {rpn_objectness: 0, rpn_box: 0, classification: 0, box: 0}
  checkpoint_every: 2000
inference:
  per_class: true
