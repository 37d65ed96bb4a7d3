# Not in the paper: a small conditional normalising flow.
base: vcoco
model:
  density: flow
