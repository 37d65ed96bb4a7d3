# The head of vcoco_plus for HICO-DET, with appearance and several targets per verb and object class.
# Its sizes and schedule are a starting point: they have not been run on HICO-DET.
#   hoi-jax train hico_det_plus data.root=hico_20160224_det --out runs/hico_plus
base: vcoco_plus
data: {train: train, val: test}
model:
  hidden: 256
  interaction:
    name: attention
    options: {members: 2, dim: 256, appearance: true, one_target: false}
train:
  steps: 24000
  optimizer: adamw
  learning_rate: 0.0005
  warmup_steps: 500
  weight_decay: 0.05
  cache: false  # it would not fit
  sampling: {persons: 8, objects: 32}
inference:
  per_class: true
  targets: 3
  hidden_weight: 0  # the benchmark has no hidden targets
  min_score: null
