model: base
task: classification
data:
  train: train.jsonl
  validation: dev.jsonl
train:
  max_steps: 16
  batch_size: 8
  lr: 0.005
  lm_weight: 0.5
  dropout: 0.1
  eval_every: 3
  device: cpu
  precision: fp32
