description: "RTE on all of GPT-J 6B's weights; needs over 110 GB across its --devices."
extends: gpt2/rte
model: EleutherAI/gpt-j-6b
train: {lr: 1e-5, checkpoint_activations: true, parallel: fsdp}
