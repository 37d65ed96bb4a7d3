# As the paper ran it: proposals come from a frozen RPN with a backbone of its own.
base: vcoco
model:
  frozen_copy: proposals
