description: "CoLA on GPT-1: is a sentence grammatical?"
model: openai-community/openai-gpt
task: classification
data:
  train: {hub: nyu-mll/glue, config: cola, split: train}
  validation: {hub: nyu-mll/glue, config: cola, split: validation}
  columns: {text: sentence}
  header: [source, label, mark, sentence]
  label_names: [unacceptable, acceptable]
  makers:  # GLUE's original files, read with --data-dir
    train: train.tsv
    validation: dev.tsv
train: {epochs: 3, batch_size: 32, lm_weight: 0, metric: matthews}
