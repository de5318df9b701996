"""Read the keys of a `ds_config.json`, and list those that are ignored or unsupported."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ZERO_TUNING = _words("""
    allgather_bucket_size allgather_partitions allgather_sequential compute_grad_norm
    contiguous_gradients cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks
    gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save ignore_unused_parameters
    leaf_module legacy_stage1 load_from_fp32_weights log_trace_cache_warnings max_live_parameters
    max_reuse_distance memory_efficient_linear mics_hierarchical_params_gather mics_shard_size
    model_persistence_threshold module_granularity_threshold overlap_comm override_module_apply
    param_persistence_threshold parameter_alignment pipeline_loading_checkpoint
    prefetch_bucket_size reduce_bucket_size reduce_scatter retain_gpu_grad_partition_until_step
    round_robin_gradients save_muon_momentum_buffer_in_memory sub_group_size
    use_all_reduce_for_fetch_params use_multi_rank_bucket_allreduce zero_hpz_partition_size
""")
_OFFLOAD_TUNING = _words("""
    buffer_count buffer_size cpuadam_cores_perc fast_init max_in_cpu nvme_path pin_memory
    pipeline_read pipeline_write
""")

#: The keys of each section that are ignored, because they only tune buffers, logging and the like.
TUNING = {
    "": _words("""
        activation_checkpointing aio autotuning checkpoint comet comms_logger compile csv_monitor
        dataloader_drop_last disable_allgather dump_state elasticity flops_profiler log_level
        gradient_predivide_factor graph_harvesting memory_breakdown monitor_config nebula
        prescale_gradients sparse_gradients steps_per_print tensorboard timers
        use_data_before_expert_parallelism wall_clock_breakdown wandb
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
    """),
    "zero_optimization": _ZERO_TUNING | {f"stage3_{key}" for key in _ZERO_TUNING},
    "zero_optimization.offload_optimizer": _OFFLOAD_TUNING,
    "zero_optimization.offload_param": _OFFLOAD_TUNING,
    "zero_optimization.zenflow": _words("offload pt_reserved_cores_perc"),
    "optimizer": _words("legacy_fusion"),
    "optimizer.params": _words("capturable differentiable foreach fused set_grad_none"),
    "scheduler.params": _words("last_batch_iteration total_num_steps"),
    "bf16": _words("check_grad_overflow immediate_grad_update"),
    "fp16": _words("""
        auto_cast consecutive_hysteresis fp16_master_weights_and_grads hysteresis
        initial_scale_power loss_scale loss_scale_window min_loss_scale
    """),
}

#: The keys of each section that would change the result. They are errors unless turned off.
UNSUPPORTED = {
    "": _words("""
        amp compression_training curriculum_learning data_efficiency eigenvalue expert_parallel
        hybrid_engine pipeline progressive_layer_drop quantization quantize_training
        sequence_parallel_size sparse_attention tensor_parallel torch_autocast weight_quantization
    """),
    "zero_optimization": _words("""
        zero_quantized_gradients zero_quantized_nontrainable_weights zero_quantized_weights
        zeropp_loco_param
    """),
    "optimizer.params": _words("amsgrad maximize max_grad_norm per_head_muon"),
    "bf16": _words("bf16_master_weights_and_grads bf16_optimizer_states"),
    "data_types": _words("buffer_dtype keep_in_fp32_modules param_dtype"),
}
for _keys in (TUNING, UNSUPPORTED):
    _keys["bfloat16"] = _keys["bf16"]

# The sections that hold the update's own arguments, where an unknown key may change the result.
_STRICT = {"optimizer.params", "scheduler.params", "zero_optimization.zenflow", "data_types"}
# An unknown key that is this similar to one that matters, by difflib's ratio, is a misspelling.
_MISSPELT = 0.85


class Section:
    """One JSON object of the config. Reading a key removes it, so none can be overlooked."""

    def __init__(self, name: str, keys: Any) -> None:
        self._is_all_auto = bool(name) and keys == "auto"
        if not (self._is_all_auto or isinstance(keys, Mapping)):
            raise ValueError(f"{name or 'the config'} must be an object, not {keys!r:.80}")
        self._name, self._keys = name, {} if self._is_all_auto else dict(keys)
        self._asked: set[str] = set()
        self._children: list[Section] = []
        self._ignored: list[str] = []

    def path(self, key: str) -> str:
        return f"{self._name}.{key}".lstrip(".")

    def has(self, key: str) -> bool:
        return self._keys.get(key) not in (None, "auto")

    def is_auto(self, key: str) -> bool:
        return self._is_all_auto or self._keys.get(key) == "auto"

    def take(self, key: str, kind: type, default: Any = None) -> Any:
        """Remove `key`, and return its value: None if it is "auto", and `default` if absent."""
        self._asked.add(key)
        value = self._keys.pop(key, "auto" if self._is_all_auto else None)
        if value is None or value == "auto":
            return default if value is None else None
        if kind in (int, float) and type(value) in (int, float) and value >= 0:
            if kind is float or value % 1 == 0:
                return kind(value)
        elif kind not in (int, float) and isinstance(value, kind):
            return value
        wanted = {int: "a whole number", float: "a number of at least 0", bool: "true or false"}
        raise ValueError(
            f"{self.path(key)} must be {wanted.get(kind, f'a {kind.__name__}')}, not {value!r}"
        )

    def choose(self, key: str, choices: Mapping[str, Any], default: str | None = None) -> Any:
        """Remove `key`, and return what `choices` maps its value to, ignoring case."""
        value = self.take(key, str, default)
        lowered = {name.lower(): meaning for name, meaning in choices.items()}
        if value is not None and value.lower() not in lowered:
            raise ValueError(
                f"{self.path(key)} is {value!r}, but shardwise supports only {', '.join(choices)}"
            )
        return value and lowered[value.lower()]

    def section(self, key: str) -> "Section":
        is_auto, keys = self.is_auto(key), self.take(key, object)
        return self.child(key, "auto" if is_auto else keys)

    def child(self, key: str, keys: Any) -> "Section":
        self._children.append(Section(self.path(key), {} if keys is None else keys))
        return self._children[-1]

    def ignore(self, key: str) -> None:
        if self._keys.pop(key, None) is not None:
            self._ignored.append(self.path(key))

    def ignored_keys(self) -> Iterator[str]:
        """Yield the paths of the unread keys. Raise an error for one that may change the result."""
        yield from self._ignored
        tuning, unsupported = (
            TUNING.get(self._name, frozenset()),
            UNSUPPORTED.get(self._name, frozenset()),
        )
        for key, value in self._keys.items():
            if value is None:
                continue
            if key in unsupported and _is_on(key, value):
                raise ValueError(f"{self.path(key)} changes the result, and is not supported")
            is_comment = key.startswith(("_", "#", "//"))
            if key not in tuning | unsupported and not is_comment and value != "auto":
                self._check_unknown(key, sorted(unsupported | self._asked))
            yield self.path(key)
        for child in self._children:
            yield from child.ignored_keys()

    def _check_unknown(self, key: str, known: list[str]) -> None:
        close = get_close_matches(key, known, n=1, cutoff=_MISSPELT)
        if close or self._name in _STRICT:
            remedy = f"did you mean {close[0]}?" if close else "it may change the result"
            raise ValueError(f"{self.path(key)} is not a key that shardwise knows: {remedy}")


def _is_on(key: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        switch = next((name for name in ("enabled", "autotp_size") if name in value), None)
        names = [switch] if switch else value
        return any(_is_on(name, value[name]) for name in names)
    return value not in (None, 0, "auto") and not (key.endswith("_size") and value == 1)
