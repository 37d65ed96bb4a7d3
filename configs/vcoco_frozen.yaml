# The paper's branches over a frozen detector, from cached features, sized for a CPU.
#   hoi-jax train vcoco_frozen data.root=v-coco model.init=detector.safetensors --out runs/frozen
base: vcoco
data:
  refit: true  # once σ is chosen, train again on every photo
images: {short_side: 512, long_side: 853}
model:
  hidden: 256
train:
  steps: 450
  optimizer: adamw
  learning_rate: 0.0005
  warmup_steps: 50
  decay: cosine
  weight_decay: 0.05
  freeze: [detector]
  sampling: {candidates: 24, persons: 4, objects: 4}
inference:
  sigma: null  # chosen on held-out training photos
