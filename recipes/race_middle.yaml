description: "RACE's middle-school exams alone."
extends: race
data:
  train: {config: middle}
  validation: {config: middle}
  test: {config: middle}
  makers: {train: train/middle, validation: dev/middle, test: test/middle}
