"""The headings under which `finetune --help` and `plan --help` list their flags."""

from typing import Any

from shardwise.cli.command import Command

_GROUPS = {
    "Model and output": (
        "model",
        "out",
        "overwrite",
        "config",
        "deepspeed",
        "as_json",
        "show_all",
    ),
    "Machine": (
        "gpu_memory",
        "host_memory",
        "gpus",
        "gpu_bfloat16",
        "tflops",
        "link_speed",
        "disk_speed",
    ),
    "Data": (
        "data",
        "data_format",
        "split",
        "columns",
        "chat_template",
        "seq_len",
        "packing",
        "cache_dir",
        "dry_run",
        "show",
    ),
    "Training": (
        "objective",
        "beta",
        "router_aux_loss",
        "epochs",
        "steps",
        "batch_size",
        "seed",
    ),
    "Optimizer": (
        "optimizer",
        "optimizer_args",
        "lr",
        "lr_schedule",
        "warmup_steps",
        "weight_decay",
        "decay_vectors",
        "max_grad_norm",
        "freeze",
        "train_only",
    ),
    "Evaluation and logging": (
        "held_out",
        "eval_data",
        "eval_split",
        "eval_every",
        "sample_tokens",
        "sample_prompt",
        "charts",
        "report_to",
    ),
    "Checkpoints": (
        "save_every",
        "keep",
        "keep_best",
        "resume",
        "resume_from",
    ),
    "Memory and speed": (
        "dtype",
        "precision",
        "stage",
        "params",
        "tier",
        "offload_dir",
        "device_budget",
        "host_budget",
        "overlap",
        "offload_grads",
        "micro_batch_size",
        "forward_batch_size",
        "activation_checkpointing",
        "offload_activations",
    ),
}


class GroupedCommand(Command):
    """Typer groups flags only in Rich's help table, which cuts long names short at 80 columns."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = {
            param.name: row for param in self.get_params(ctx) if (row := param.get_help_record(ctx))
        }
        sections = {
            heading: [rows.pop(name) for name in names if name in rows]
            for heading, names in _GROUPS.items()
        }
        for heading, listed in (sections | {"Other": list(rows.values())}).items():
            if listed:
                with formatter.section(heading):
                    formatter.write_dl(listed)
