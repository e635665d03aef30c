description: "BANKING77 on GPT-2: classify a bank customer's query into 77 intents."
model: openai-community/gpt2
task: classification
data:
  train: {hub: legacy-datasets/banking77, split: train}
  test: {hub: legacy-datasets/banking77, split: test}
  makers:  # the original files, read with --data-dir
    train: train.csv
    test: test.csv
    columns: {label: category}
train: {epochs: 3, batch_size: 32, lr: 1e-4, lm_weight: 0}
