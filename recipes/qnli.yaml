description: "QNLI on GPT-2: does the sentence answer the question?"
model: openai-community/gpt2
task: entailment
data:
  train: {hub: nyu-mll/glue, config: qnli, split: train}
  validation: {hub: nyu-mll/glue, config: qnli, split: validation}
  columns: {premise: question, hypothesis: sentence}
  makers:  # GLUE's original files, read with --data-dir
    train: train.tsv
    validation: dev.tsv
train: {epochs: 3, batch_size: 32, lm_weight: 0.5}
