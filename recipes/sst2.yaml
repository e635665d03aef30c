description: "SST-2 on GPT-1: is a film review positive or negative?"
model: openai-community/openai-gpt
task: classification
data:
  train: {hub: nyu-mll/glue, config: sst2, split: train}
  validation: {hub: nyu-mll/glue, config: sst2, split: validation}
  columns: {text: sentence}
  label_names: {0: negative, 1: positive}
  makers:  # GLUE's original files, read with --data-dir
    train: train.tsv
    validation: dev.tsv
train: {epochs: 1, batch_size: 32, warmup: 0.002, lm_weight: 0.5, head: plain}
