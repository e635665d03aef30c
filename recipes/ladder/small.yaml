description: "The smallest of three tiny language models on WikiText-2, for `finetune pretrain`."
model: preset:gpt2
task: language_modelling
architecture: {layers: 2, width: 32, heads: 2, context: 256}
data:
  train: {hub: Salesforce/wikitext, config: wikitext-2-raw-v1, split: train}
  validation: {hub: Salesforce/wikitext, config: wikitext-2-raw-v1, split: validation}
  documents: line
  makers: {train: wiki.train.raw, validation: wiki.valid.raw}  # the original files, read with --data-dir
train: {batch_size: 8}
