# Table 4: no FPN. Boxes are pooled from res4, and each branch has its own res5.
# model.init needs a C4 detector: train vcoco_c4+coco_detector first.
base: vcoco
model:
  detector: {kind: c4, pool_size: 14}
