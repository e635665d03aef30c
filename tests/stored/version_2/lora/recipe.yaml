description: ''
model: /stored/base
revision: null
task: classification
data:
  train: /stored/train.jsonl
  validation: /stored/dev.jsonl
  test: null
  columns:
    text:
    - text
  makers: null
  encoding: null
  header: null
  sheet: null
  ragged: false
  explode: []
  label_file: null
  holdout: 0.1
  seed: 0
  target: class
  label_names: {}
  no_label:
  - '-'
  - '-1'
  positive: null
  answers: auto
  max_length: 48
  truncation: head
train:
  epochs: 5
  max_steps: 12
  batch_size: 8
  lr: 0.005
  head: standardised
  head_lr: 0.002
  fresh_head: false
  class_weights: null
  lm_weight: 0.5
  warmup: 0.1
  schedule: linear
  weight_decay: 0.01
  clip: 1.0
  dropout: 0.1
  seed: 0
  metric: accuracy
  metrics: {}
  eval_every: null
  patience: null
  save_every: null
  save_minutes: 10.0
  tensorboard: false
  parallel: ddp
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
