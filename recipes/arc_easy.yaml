description: "ARC-Easy on GPT-2, for `finetune prompt`: science questions from school exams."
model: openai-community/gpt2
task: multiple_choice
data:
  train: {hub: allenai/ai2_arc, config: ARC-Easy, split: train}
  validation: {hub: allenai/ai2_arc, config: ARC-Easy, split: validation}
  test: {hub: allenai/ai2_arc, config: ARC-Easy, split: test}  # published scores are of this split
  columns: {question: question, label: answerKey}
  answers: letter
  makers: {train: train*, validation: validation*}  # the Hub's files, read with --data-dir
prompt:
  template: "Question: {question}\nAnswer: {answer}"
