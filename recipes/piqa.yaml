description: "PIQA on GPT-2, for `finetune prompt`: which solution achieves a physical goal?"
model: openai-community/gpt2
task: multiple_choice
data:
  train: {hub: baber/piqa, split: train}
  validation: {hub: baber/piqa, split: validation}
  columns: {question: goal, choices: [sol1, sol2]}
  label_file: "{stem}-labels.lst"
  answers: from_0
  strip: false  # as in lm-evaluation-harness
  makers: {train: train.jsonl, validation: valid.jsonl}  # the original files, read with --data-dir
prompt:
  template: "Question: {question}\nAnswer: {answer}"
