description: "GoEmotions on GPT-2: which of 28 emotions does a comment show?"
model: openai-community/gpt2
task: classification
data:
  train: {hub: google-research-datasets/go_emotions, config: simplified, split: train}
  validation: {hub: google-research-datasets/go_emotions, config: simplified, split: validation}
  test: {hub: google-research-datasets/go_emotions, config: simplified, split: test}
  columns: {label: labels}
  header: [text, labels, id]
  target: multi_label
  label_names: [
    admiration, amusement, anger, annoyance, approval, caring, confusion, curiosity, desire, disappointment,
    disapproval, disgust, embarrassment, excitement, fear, gratitude, grief, joy, love, nervousness, optimism,
    pride, realization, relief, remorse, sadness, surprise, neutral,
  ]
  makers:  # the original files, read with --data-dir
    train: train.tsv
    validation: dev.tsv
    test: test.tsv
train: {epochs: 2, batch_size: 32, lr: 1e-4, lm_weight: 0, tune_thresholds: true}
