description: "RACE's high-school exams alone."
extends: race
data:
  train: {config: high}
  validation: {config: high}
  test: {config: high}
  makers: {train: train/high, validation: dev/high, test: test/high}
