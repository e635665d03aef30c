"""A minimal transformers script that runs one training step or one prediction, to time start-up on a CPU.

python minimal_script.py {train,predict} MODEL INPUT_JSONL OUTPUT_FILE
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

LABEL_COUNT = 77  # BANKING77's
BATCH_SIZE = 32

subcommand, model_name, input_path, output_path = sys.argv[1:]
rows = [json.loads(line) for line in Path(input_path).read_bytes().splitlines()]
label_names = sorted({row["label"] for row in rows})
tokenizer = AutoTokenizer.from_pretrained(model_name)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForSequenceClassification.from_pretrained(
    model_name, num_labels=LABEL_COUNT, pad_token_id=tokenizer.pad_token_id
)
if subcommand == "train":
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    batch_rows = rows[:: len(rows) // BATCH_SIZE][:BATCH_SIZE]
    batch = tokenizer([row["text"] for row in batch_rows], padding=True, return_tensors="pt")
    labels = torch.tensor([label_names.index(row["label"]) for row in batch_rows])
    with torch.autocast("cpu", enabled=torch.cpu.get_capabilities().get("avx512_bf16", False)):
        output = model(**batch, labels=labels).loss
    output.backward()
    optimizer.step()
else:
    with torch.inference_mode():
        output = model(**tokenizer(rows[0]["text"], return_tensors="pt")).logits.softmax(1)
Path(output_path).write_text(str(output.tolist()))
