description: "RTE on GPT-1, with the paper's settings."
extends: rte
model: openai-community/openai-gpt
train: {warmup: 0.002}
