description: "RTE on SmolLM2: does the premise entail the hypothesis?"
model: HuggingFaceTB/SmolLM2-135M
task: entailment
data:
  train: {hub: nyu-mll/glue, config: rte, split: train}
  validation: {hub: nyu-mll/glue, config: rte, split: validation}
  columns: {premise: sentence1, hypothesis: sentence2}
  makers:  # GLUE's own files, read with --data-dir
    train: train.tsv
    validation: dev.tsv
train: {epochs: 2, batch_size: 16, lr: 2e-4, lm_weight: 0.1}
