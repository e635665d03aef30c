description: "RTE on GPT-J 6B with LoRA; needs a GPU."
extends: gpt2/rte
model: EleutherAI/gpt-j-6b
lora: {rank: 16}
train: {lr: 1e-4}
