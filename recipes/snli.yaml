description: "SNLI on GPT-2: is a pair of captions entailment, contradiction or neutral?"
model: openai-community/gpt2
task: entailment
data:
  train: {hub: stanfordnlp/snli, config: plain_text, split: train}
  validation: {hub: stanfordnlp/snli, config: plain_text, split: validation}
  test: {hub: stanfordnlp/snli, config: plain_text, split: test}
  makers:  # the original files, read with --data-dir
    train: snli_1.0_train.jsonl
    validation: snli_1.0_dev.jsonl
    test: snli_1.0_test.jsonl
    columns: {premise: sentence1, hypothesis: sentence2, label: gold_label}
train: {epochs: 3, batch_size: 32, lm_weight: 0.5}
