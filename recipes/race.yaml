description: "RACE on GPT-2: reading comprehension from English exams."
model: openai-community/gpt2
task: multiple_choice
data:
  train: {hub: ehovy/race, config: all, split: train}
  validation: {hub: ehovy/race, config: all, split: validation}
  test: {hub: ehovy/race, config: all, split: test}
  columns: {context: article, choices: options, label: answer}
  explode: [questions, options, answers]  # a file holds an article and all its questions
  answers: letter
  makers:  # the original files, read with --data-dir
    train: train
    validation: dev
    test: test
    columns: {question: questions, label: answers}
train: {epochs: 3, batch_size: 32, lm_weight: 0.5}
