# Gupta and Malik's model C: the action from the person alone, and one fitted Gaussian per role.
base: vcoco
model:
  interaction: none
  density: {name: clusters, options: {clusters: 1, fit_scale: true}}
