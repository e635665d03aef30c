description: "MRPC on SmolLM2: are two sentences paraphrases?"
model: HuggingFaceTB/SmolLM2-135M
task: similarity
data:
  train: {hub: nyu-mll/glue, config: mrpc, split: train}
  validation: {hub: nyu-mll/glue, config: mrpc, split: validation}
  columns: {text_a: sentence1, text_b: sentence2}
  label_names: {0: not_equivalent, 1: equivalent}
  positive: equivalent
  makers:  # GLUE's original files, read with --data-dir
    train: train.tsv
    validation: dev.tsv
    columns: {text_a: "#1 String", text_b: "#2 String", label: Quality}
train: {epochs: 1, batch_size: 16, lr: 2e-4, lm_weight: 0, metric: f1}
