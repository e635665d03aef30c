description: "RACE on GPT-1, with the paper's settings."
extends: race
model: openai-community/openai-gpt
train: {epochs: 3, batch_size: 32, lr: 6.25e-5, warmup: 0.002, lm_weight: 0.5, head: plain}
prompt:  # the paper's zero-shot heuristic is accuracy_normalised
  template: "{context} {question} {answer}"
  length: tokens
