description: "CoLA on GPT-1, with the paper's settings."
extends: cola
model: openai-community/openai-gpt
train: {epochs: 3, batch_size: 32, lr: 6.25e-5, warmup: 0.002, lm_weight: 0.5, head: plain}
prompt:  # the paper's zero-shot heuristic: a threshold on the tokens' mean log-probability
  fluent: acceptable
