# Not in the paper: a heavy-tailed density with a learned scale.
base: vcoco
model:
  density: student_t
