description: "SciTail on GPT-2: does a web sentence entail a science answer?"
model: openai-community/gpt2
task: entailment
data:
  train: {hub: allenai/scitail, config: tsv_format, split: train}
  validation: {hub: allenai/scitail, config: tsv_format, split: validation}
  test: {hub: allenai/scitail, config: tsv_format, split: test}
  header: [premise, hypothesis, label]
  makers:  # the original files, read with --data-dir
    train: tsv_format/scitail_1.0_train.tsv
    validation: tsv_format/scitail_1.0_dev.tsv
    test: tsv_format/scitail_1.0_test.tsv
train: {epochs: 3, batch_size: 32, lm_weight: 0.5}
