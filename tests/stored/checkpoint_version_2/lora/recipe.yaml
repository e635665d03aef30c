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
  tidy: null
  strip: true
  documents: file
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
  epochs: 3
  max_steps: 16
  batch_size: 8
  lr: 0.005
  head: standardised
  head_lr: 0.02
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
  eval_every: 3
  patience: null
  save_every: null
  save_minutes: 10.0
  tensorboard: false
  parallel: ddp
  device: cpu
  precision: fp32
  compile: auto
  token_budget: null
  freeze: 0
  checkpoint_activations: false
prompt:
  template: null
  words: {}
  instruction: ''
  shots: 0
  seed: 0
  length: characters
  blank: null
  fluent: null
lora:
  rank: 2
  alpha: 4.0
  targets: all
  base_bits: null
architecture: {}
