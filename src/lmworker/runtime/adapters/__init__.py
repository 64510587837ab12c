"""LoRA adapters: from a PEFT folder to the weights that a step multiplies by."""
