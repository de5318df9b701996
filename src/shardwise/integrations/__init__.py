"""Trainer, Lightning and DeepSpeed's configs. Each module imports only its own framework."""
