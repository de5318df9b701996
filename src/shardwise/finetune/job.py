"""Settle every choice, and refuse bad input, before any weight is loaded."""

from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from shardwise.finetune.checkpoints import find_start
from shardwise.finetune.documents import check_data_file, read_documents
from shardwise.finetune.footprint import embedding_shape, measure_footprint
from shardwise.finetune.machine import Machine, measure_machine
from shardwise.finetune.options import Dtype, Options
from shardwise.finetune.output import check_output, require_disk_space
from shardwise.finetune.packing import Corpus, pack
from shardwise.finetune.placement import (
    Footprint,
    Placement,
    choose_dtype,
    choose_placement,
    choose_stage,
    require_gpu_memory,
    resident_bytes,
)
from shardwise.finetune.pretrained import Pretrained
from shardwise.finetune.recipe import Recipe, check_resumable, recipe_of
from shardwise.finetune.schedule import Schedule, choose_schedule
from shardwise.finetune.tokens import tokenize
from shardwise.parallel.ranks import on_every_rank
from shardwise.storage.host import require_host_memory


@dataclass(frozen=True)
class Job:
    options: Options
    pretrained: Pretrained
    parameter_count: int
    corpus: Corpus
    schedule: Schedule
    machine: Machine
    dtype: Dtype
    stage: int | None
    placement: Placement
    recipe: Recipe
    start: Path | None  # the checkpoint to resume from
    start_in_words: str | None


def prepare_job(options: Options) -> Job:
    check_data_file(options.data)
    start = find_start(options)
    check_output(options)
    documents = read_documents(options.data, options.data_format)

    pretrained = Pretrained(options.model)
    longest = pretrained.context_length
    if options.seq_len and longest and options.seq_len > longest:
        raise ValueError(f"--seq-len {options.seq_len} exceeds the model's limit of {longest}")
    machine = measure_machine()
    dtype = choose_dtype(machine, options)
    skeleton = pretrained.skeleton(dtype)
    whole = measure_footprint(skeleton)

    tokens = tokenize(documents, pretrained.tokenizer)
    corpus = pack(tokens, options, longest)
    vocabulary, _ = embedding_shape(skeleton)
    if tokens.max() >= vocabulary:
        raise ValueError(
            f"--model {options.model}: its tokenizer gives token {tokens.max()}, "
            f"but the model has only {vocabulary} embeddings"
        )

    schedule = choose_schedule(options, len(corpus.train))
    recipe = recipe_of(options, corpus, schedule)
    _require_agreement(recipe)
    start_in_words = check_resumable(start, recipe) if start else None

    stage = choose_stage(machine, whole, corpus.train.seq_len, options)
    own = whole.on_one_rank(stage, machine.ranks)
    placement = choose_placement(machine, own, corpus.train.seq_len, options)
    _require_support(skeleton, stage, placement)
    _require_memory(machine, own, placement)
    checkpoint_bytes = whole.weights + whole.state if options.save_every else 0
    require_disk_space(options.out, whole.weights + checkpoint_bytes)
    return Job(
        options=options,
        pretrained=pretrained,
        parameter_count=skeleton.num_parameters(),
        corpus=corpus,
        schedule=schedule,
        machine=machine,
        dtype=dtype,
        stage=stage,
        placement=placement,
        recipe=recipe,
        start=start,
        start_in_words=start_in_words,
    )


def _require_agreement(recipe: Recipe) -> None:
    """Each host reads its own copy of the data, and of the command line."""
    first, *others = on_every_rank(lambda: recipe)
    for rank, other in enumerate(others, start=1):
        for flag, value in other.items():
            if value != first[flag]:
                raise ValueError(f"{flag} is {first[flag]} on rank 0, but {value} on rank {rank}")


def _require_support(skeleton: PreTrainedModel, stage: int | None, placement: Placement) -> None:
    name = type(skeleton).__name__
    if placement.activation_checkpointing and not skeleton.supports_gradient_checkpointing:
        raise ValueError(
            f"{name} does not support activation checkpointing: pass --no-activation-checkpointing"
        )
    if stage in (2, 3) and getattr(skeleton.config, "layerdrop", None):
        raise ValueError(
            f"{name} skips blocks at random, but stage {stage} needs every rank to run the same "
            "ones: set layerdrop to 0 in its config, or pass --stage 1"
        )


def _require_memory(machine: Machine, footprint: Footprint, placement: Placement) -> None:
    on_device, on_host = resident_bytes(footprint, placement)
    if machine.has_gpu:
        require_gpu_memory(machine, footprint, placement)
        purpose = "what this run offloads from the GPU"
    else:
        on_host += on_device
        purpose = "the model with its gradients and optimizer state"
    if machine.ranks_on_host > 1:
        purpose += f", on {machine.ranks_on_host} ranks"
    require_host_memory(on_host * machine.ranks_on_host, purpose)
