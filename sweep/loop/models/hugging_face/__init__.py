"""The parts of a Hugging Face model's builder."""
