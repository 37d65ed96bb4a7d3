# Appendix A: a mixture density network with M = 2.
base: vcoco
model:
  density: {name: mixture, options: {components: 2}}
