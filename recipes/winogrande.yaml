description: "WinoGrande on GPT-2, for `finetune prompt`: who or what fills the blank?"
model: openai-community/gpt2
task: multiple_choice
data:
  train: {hub: allenai/winogrande, config: winogrande_m, split: train}
  validation: {hub: allenai/winogrande, config: winogrande_m, split: validation}
  columns: {context: sentence, choices: [option1, option2], label: answer}
  answers: from_1
  makers: {train: train_m.jsonl, validation: dev.jsonl}  # the original files, read with --data-dir
prompt:
  blank: _
