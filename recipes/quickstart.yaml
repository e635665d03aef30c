# The 400 messages in quickstart.csv are model-written and model-labeled.
description: "A first run on a laptop: classify a shop's support messages into four topics."
model: distilbert/distilgpt2
task: classification
data:
  train: quickstart.csv
  holdout: 0.2
train: {epochs: 3, batch_size: 16, lr: 2e-4, lm_weight: 0.5}
