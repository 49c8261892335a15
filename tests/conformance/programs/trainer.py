"""Hugging Face's Trainer on distilgpt2, saving as it goes. Rank 0 prints the weights' digest."""

import hashlib

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
texts = [f"{n} times {n} is {n * n}, and that is all there is to say about it." for n in range(96)]
data = [{"input_ids": ids[:12], "labels": ids[:12]} for ids in tokenizer(texts)["input_ids"]]
arguments = TrainingArguments(
    "out", use_cpu=True, max_steps=12, per_device_train_batch_size=2, save_steps=5,
    save_total_limit=1, logging_strategy="no", report_to=[], ddp_find_unused_parameters=False,
)  # fmt: skip
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train()

digest = hashlib.sha256()
for tensor in model.state_dict().values():
    digest.update(tensor.numpy().tobytes())
if trainer.is_world_process_zero():
    print("weights of", torch.distributed.get_world_size(), digest.hexdigest())
