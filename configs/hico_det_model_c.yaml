# Gupta and Malik's model C on HICO-DET, the paper's baseline in Table 6.
base: hico_det
model:
  interaction: none
  density: {name: clusters, options: {clusters: 1, fit_scale: true}}
