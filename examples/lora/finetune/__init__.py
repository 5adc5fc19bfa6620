"""LoRA fine-tuning of a language model that is too large for its clients."""
