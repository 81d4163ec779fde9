"""Works out what a Hugging Face model's training step takes, by running it on tensors with no values."""
