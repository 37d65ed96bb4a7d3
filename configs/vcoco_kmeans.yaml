# Table 3(a): no target localisation. Targets are expected at two k-means offsets per role.
base: vcoco
model:
  density: {name: clusters, options: {clusters: 2}}
