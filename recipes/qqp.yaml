description: "QQP on GPT-2: are two questions duplicates?"
model: openai-community/gpt2
task: similarity
data:
  train: {hub: nyu-mll/glue, config: qqp, split: train}
  validation: {hub: nyu-mll/glue, config: qqp, split: validation}
  columns: {text_a: question1, text_b: question2}
  label_names: [not_duplicate, duplicate]
  positive: duplicate
  makers:  # GLUE's original files, read with --data-dir
    train: train.tsv
    validation: dev.tsv
    columns: {label: is_duplicate}
train: {epochs: 3, batch_size: 32, lm_weight: 0.5, metric: f1}
