# Table 3(b): no interaction branch. The action is scored from the person alone.
base: vcoco
model:
  interaction: none
