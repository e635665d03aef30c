description: "MNLI on GPT-2; its test split here is the mismatched validation set."
model: openai-community/gpt2
task: entailment
data:
  train: {hub: nyu-mll/glue, config: mnli, split: train}
  validation: {hub: nyu-mll/glue, config: mnli, split: validation_matched}
  test: {hub: nyu-mll/glue, config: mnli, split: validation_mismatched}
  makers:  # GLUE's original files, read with --data-dir
    train: train.tsv
    validation: dev_matched.tsv
    test: dev_mismatched.tsv
    columns: {premise: sentence1, hypothesis: sentence2, label: gold_label}
train: {epochs: 3, batch_size: 32, lm_weight: 0.5}
