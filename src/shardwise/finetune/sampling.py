"""Generate a short greedy sample, to show what training changed."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from shardwise.finetune.config import RunConfig
from shardwise.finetune.data.examples import Chat
from shardwise.finetune.data.template import ChatTemplate
from shardwise.finetune.data.tokens import token_ids
from shardwise.parallel.ranks import on_first_rank
from shardwise.parallel.structure import unwrap

_TEXT_PROMPT_TOKENS = 8
_LONGEST_PROMPT = 256


def sample_prompt(config: RunConfig) -> list[int]:
    """Return the tokens of `--sample-prompt`, or of a held-out example up to its first answer."""
    tokenizer: Any = config.pretrained.tokenizer
    store, given = config.corpus.store, config.options.sample_prompt
    if given and store.totals.has_chats:
        chat = Chat([{"role": "user", "content": given}])
        text = ChatTemplate(tokenizer).render(chat, prompting=True)
        prompt: list[int] = tokenizer.encode(text, add_special_tokens=False)
    elif given:
        prompt = tokenizer.encode(given)
        prompt = prompt[:-1] if prompt[1:] and prompt[-1] == tokenizer.eos_token_id else prompt
    else:
        store = (config.corpus.evaluation or config.corpus).store
        start, stop = store.bounds(store.totals.examples - 1, store.totals.examples).tolist()
        if len(config.corpus.held_out_spans) and not config.corpus.arrangement.holds_out_end:
            start, stop = config.corpus.held_out_spans[-1].tolist()
        tokens = store.tokens(start, min(stop - 1, start + config.corpus.train.seq_len))
        is_context = (tokens < 0).tolist()
        length = [*is_context, False].index(False) or _TEXT_PROMPT_TOKENS
        prompt = token_ids(tokens[:length]).tolist()
    room = (config.pretrained.context_length or 2**31) - config.options.sample_tokens
    return prompt[-max(1, min(room, _LONGEST_PROMPT)) :]


@torch.no_grad()
def generate(
    model: nn.Module, prompt: list[int], count: int, stops: Collection[int], device: torch.device
) -> list[int]:
    """Decode up to `count` tokens greedily. Call on every rank: all follow rank 0's choices.

    `model.generate` would apply the model's own settings, such as a repetition penalty, and would
    let each rank choose its own tokens.
    """
    model.eval()
    takes = inspect.signature(unwrap(model).forward).parameters
    keywords: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
    name = "cache" if "cache" in takes else "past_key_values"  # transformers is renaming it
    tokens, unseen = list(prompt), prompt
    while len(tokens) < len(prompt) + count:
        inputs = torch.tensor([unseen], device=device)
        try:
            output = model(input_ids=inputs, use_cache=True, **keywords)
        except (AttributeError, RuntimeError, ValueError) as error:
            raise RuntimeError(
                f"{type(unwrap(model)).__name__} failed to generate a sample: "
                "pass --sample-tokens 0 to train without one"
            ) from error
        tokens.append(on_first_rank(output.logits[0, -1].argmax().item))
        if tokens[-1] in stops:
            break
        unseen = tokens
        if (cache := output.get("cache", output.get("past_key_values"))) is not None:
            unseen, keywords[name] = tokens[-1:], cache
    return tokens[len(prompt) :]


def stop_tokens(config: RunConfig, model: nn.Module) -> list[int]:
    """Return the model's own EOS tokens, then the tokenizer's, then those that end the answers."""
    own = getattr(getattr(unwrap(model), "generation_config", None), "eos_token_id", None)
    stops = [
        *(own if isinstance(own, list | tuple) else [own]),
        config.pretrained.tokenizer.eos_token_id,
        *config.corpus.store.totals.stop_ids,
    ]
    return [token for token in dict.fromkeys(stops) if token is not None]


def set_stop_tokens(config: RunConfig, model: nn.Module) -> None:
    """Make `generate`, and any server that reads the saved model, stop where it was taught to."""
    stops = stop_tokens(config, model)
    settings = getattr(unwrap(model), "generation_config", None)
    if settings is not None and stops != [settings.eos_token_id]:
        settings.eos_token_id = stops
