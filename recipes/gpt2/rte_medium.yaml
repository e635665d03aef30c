description: "RTE on GPT-2 medium (355M)."
extends: gpt2/rte
model: openai-community/gpt2-medium
