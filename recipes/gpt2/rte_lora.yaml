description: "RTE on GPT-2 with LoRA."
extends: gpt2/rte
lora: {rank: 16}
