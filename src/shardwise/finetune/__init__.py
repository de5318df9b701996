"""The recipe behind `shardwise finetune`. `run.run` ties the modules together."""
