"""The training jobs: Llama shapes with random weights and tokens."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Job:
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int = 32_000
    batch: int = 4
    sequence: int = 2048

    def build_model(self, device: torch.device) -> torch.nn.Module:
        """The same bf16 weights on every call, with activation checkpointing on."""
        from transformers import AutoModelForCausalLM, LlamaConfig

        config = LlamaConfig(
            hidden_size=self.hidden,
            intermediate_size=self.intermediate,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            vocab_size=self.vocabulary,
            tie_word_embeddings=False,
            use_cache=False,
        )
        torch.manual_seed(0)
        with device:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        # transformers is renaming this method, and warns of the old name where it has both.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
        return model.train()

    def build_tokens(self, device: torch.device, micro_batches: int = 1) -> torch.Tensor:
        generator = torch.Generator().manual_seed(1)
        shape = (micro_batches * self.batch, self.sequence)
        return torch.randint(self.vocabulary, shape, generator=generator).to(device)


JOBS = {
    "tiny": Job(32, 64, layers=2, heads=2, kv_heads=2, vocabulary=128, batch=1, sequence=16),
    "small": Job(768, 2048, layers=6, heads=12, kv_heads=4, vocabulary=8000, batch=1, sequence=128),
    "1b": Job(2048, 8192, layers=16, heads=32, kv_heads=8),
    "3b": Job(3072, 8192, layers=28, heads=24, kv_heads=8),
    "7b": Job(4096, 11008, layers=32, heads=32, kv_heads=32),
    "8b": Job(4096, 14336, 32, heads=32, kv_heads=8, vocabulary=128_256, batch=1, sequence=4096),
    "13b": Job(5120, 13824, layers=40, heads=40, kv_heads=40),
}
