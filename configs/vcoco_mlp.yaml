# Table 5: an MLP on the joined features of person and object, in place of summed logits.
base: vcoco
model:
  interaction: {name: mlp, options: {hidden: 512}}
