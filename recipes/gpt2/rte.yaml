description: "RTE on GPT-2."
extends: rte
model: openai-community/gpt2
train: {epochs: 3, batch_size: 32, lr: null, lm_weight: 0.5}  # null selects the default learning rate for full or LoRA training
