description: "RTE on Qwen3 0.6B, with LoRA."
extends: gpt2/rte
model: Qwen/Qwen3-0.6B-Base
lora: {}
train: {lm_weight: 0}
