"""Reading a LoRA adapter that peft saved: its settings, its files, and fitting it to a model."""
