"""Language models: GPT-2, Llama, Qwen and Gemma in Flax, their weights, and LoRA on top."""
