description: "RTE on GPT-Neo 125M."
extends: gpt2/rte
model: EleutherAI/gpt-neo-125m
