description: "RTE on Pythia 160M."
extends: gpt2/rte
model: EleutherAI/pythia-160m
train: {lr: 2e-5}
