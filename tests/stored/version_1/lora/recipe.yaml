description: ''
model: /stored/base
revision: null
task: classification
data:
  train: /stored/train.jsonl
  validation: /stored/dev.jsonl
  test: /stored/test.jsonl
  columns:
    text:
    - text
  makers: null
  encoding: utf-8-sig
  holdout: 0.1
  seed: 0
  target: class
  label_names: {}
  positive: null
  answers: auto
  max_length: 48
  truncation: head
train:
  epochs: 5
  max_steps: 12
  batch_size: 8
  lr: 0.005
  lm_weight: 0.5
  warmup: 0.1
  schedule: linear
  weight_decay: 0.01
  clip: 1.0
  dropout: 0.1
  seed: 0
  metric: accuracy
  device: cpu
  precision: fp32
  token_budget: null
  freeze: 0
  checkpoint_activations: false
lora:
  rank: 2
  alpha: 4.0
  targets: all
architecture: {}
