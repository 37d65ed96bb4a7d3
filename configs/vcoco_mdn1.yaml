# Appendix A: a mixture density network with M = 1.
base: vcoco
model:
  density: {name: mixture, options: {components: 1}}
