"""Fine-tunes distilgpt2 with LoRA on 2 ranks, into the folder `argv[1]`. It needs no guard."""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    get_linear_schedule_with_warmup,
)

from engine import fit

NAME, folder = "distilbert/distilgpt2", Path(sys.argv[1])
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
rows = [
    tokenizer(f"Run {n} has" + " one more rank," * (n % 5) + " and resumes.") for n in range(48)
]
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)

settings = LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), settings)
optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
fit(
    model,
    DataLoader(rows[:40], 2, shuffle=True, collate_fn=collator, num_workers=1),
    optimizer,
    epochs=2,
    scheduler=get_linear_schedule_with_warmup(optimizer, 2, 20),
    val=DataLoader(rows[40:], 3, collate_fn=collator),
    output_dir=folder,
    num_gpus=2,
    resume=True,
    options={"SOLVER.SAVE_FROZEN": False, "SOLVER.CHECKPOINT_PERIOD": 4, "MODEL.DEVICE": "cpu"},
)
model.save_pretrained(folder / "adapter")
torch.save(dict(collator(rows[40:])), folder / "val.pt")
