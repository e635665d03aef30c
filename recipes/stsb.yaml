description: "STS-B on SmolLM2: how similar are two sentences, from 0 to 5?"
model: HuggingFaceTB/SmolLM2-135M
task: similarity
data:
  train: {hub: nyu-mll/glue, config: stsb, split: train}
  validation: {hub: nyu-mll/glue, config: stsb, split: validation}
  columns: {text_a: sentence1, text_b: sentence2}
  target: score
  makers:  # GLUE's original files, read with --data-dir
    train: train.tsv
    validation: dev.tsv
    columns: {label: score}
train: {epochs: 1, batch_size: 16, lr: 3e-4, lm_weight: 0}
