"""Language models: GPT-2 and Llama in Flax, their pretrained weights, and LoRA on top of those."""
