# The Story Cloze Test (Mostafazadeh et al., 2016) is available from its authors on request:
# https://cs.rochester.edu/nlp/rocstories/. Pass the directory of the two spring 2016 files with --data-dir.
description: "Story Cloze on SmolLM2: which ending fits? Needs --data-dir."
model: HuggingFaceTB/SmolLM2-135M
task: multiple_choice
data:
  train: cloze_test_val__spring2016 - cloze_test_ALL_val.csv  # there is no labeled training set
  test: cloze_test_test__spring2016 - cloze_test_ALL_test.csv
  holdout: 374
  columns:
    context: [InputSentence1, InputSentence2, InputSentence3, InputSentence4]
    choices: [RandomFifthSentenceQuiz1, RandomFifthSentenceQuiz2]
    label: AnswerRightEnding
  answers: from_1
train: {epochs: 2, batch_size: 16, lr: 1.5e-4, lm_weight: 0.5}
