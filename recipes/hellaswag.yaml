description: "HellaSwag on GPT-2, for `finetune prompt`: which ending continues the scene?"
model: openai-community/gpt2
task: multiple_choice
data:
  train: {hub: Rowan/hellaswag, split: train}
  validation: {hub: Rowan/hellaswag, split: validation}
  tidy: hellaswag
  columns: {context: query, label: gold}
  answers: from_0
  strip: false  # as in lm-evaluation-harness
  makers: {train: "*train*.jsonl", validation: "*val*.jsonl"}  # the original files, read with --data-dir
prompt:
  template: "{context} {answer}"
