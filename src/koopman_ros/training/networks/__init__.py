"""What the torch learners share: trainable networks, the optimizer, batch sampling and fine-tuning."""
