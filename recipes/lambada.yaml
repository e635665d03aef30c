description: "LAMBADA on GPT-2, for `finetune prompt`: what is a passage's last word?"
model: openai-community/gpt2
task: language_modelling
data:
  test: {hub: EleutherAI/lambada_openai, config: default, split: test}
  makers: {test: lambada_test.jsonl}  # OpenAI's original file, read with --data-dir
