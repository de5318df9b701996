"""Settle every choice, and refuse bad input, before any weight is loaded."""

import os
from dataclasses import dataclass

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
    require_gpu_memory,
    resident_bytes,
)
from shardwise.finetune.pretrained import Pretrained
from shardwise.finetune.schedule import Schedule, choose_schedule
from shardwise.finetune.tokens import tokenize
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
    placement: Placement


def prepare_job(options: Options) -> Job:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise RuntimeError("finetune runs in one process: start it without torchrun")
    check_data_file(options.data)
    check_output(options)
    documents = read_documents(options.data, options.data_format)

    pretrained = Pretrained(options.model)
    longest = pretrained.context_length
    if options.seq_len and longest and options.seq_len > longest:
        raise ValueError(f"--seq-len {options.seq_len} exceeds the model's limit of {longest}")
    machine = measure_machine()
    dtype = choose_dtype(machine, options)
    skeleton = pretrained.skeleton(dtype)
    footprint = measure_footprint(skeleton)

    tokens = tokenize(documents, pretrained.tokenizer)
    corpus = pack(tokens, options, longest)
    vocabulary, _ = embedding_shape(skeleton)
    if tokens.max() >= vocabulary:
        raise ValueError(
            f"--model {options.model}: its tokenizer gives token {tokens.max()}, "
            f"but the model has only {vocabulary} embeddings"
        )

    placement = choose_placement(machine, footprint, corpus.train.seq_len, options)
    if placement.activation_checkpointing and not skeleton.supports_gradient_checkpointing:
        raise ValueError(
            f"{type(skeleton).__name__} does not support activation checkpointing: "
            "pass --no-activation-checkpointing"
        )
    _require_memory(machine, footprint, placement)
    require_disk_space(options.out, footprint.weights)
    return Job(
        options=options,
        pretrained=pretrained,
        parameter_count=skeleton.num_parameters(),
        corpus=corpus,
        schedule=choose_schedule(options, len(corpus.train)),
        machine=machine,
        dtype=dtype,
        placement=placement,
    )


def _require_memory(machine: Machine, footprint: Footprint, placement: Placement) -> None:
    on_device, on_host = resident_bytes(footprint, placement)
    if machine.has_gpu:
        require_gpu_memory(machine, footprint, placement)
        require_host_memory(on_host, "what this run offloads from the GPU")
    else:
        require_host_memory(on_device + on_host, "the model with its gradients and optimizer state")
