"""Train every weight of a language model on a text file, with one block at a time on the GPU.

    python examples/block_streaming.py
    python examples/block_streaming.py --model meta-llama/Llama-3.1-8B --text book.txt \\
        --seq-len 4096 --batch-size 16

The weights, their gradients, the optimizer's state and the blocks' inputs stay in host memory.
`shardwise plan` says how much of that a job needs. Without a GPU it runs on the CPU.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("lighthouse.txt"))
    parser.add_argument("--seq-len", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--out", default="runs/block-streaming")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8-sig")).input_ids)
    if len(tokens) < args.seq_len:
        parser.error(f"{args.text} has {len(tokens)} tokens, fewer than --seq-len")
    sequences = tokens.unfold(0, args.seq_len, args.seq_len)

    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).train()
    model = sw.shard(model, stage=3, params="cpu")
    model = sw.recompute(model, micro_batch_size=1, offload=True)
    optimizer = sw.AdamW(
        model.parameters(),
        lr=2e-5,
        max_grad_norm=1.0,
        storage=sw.Storage("cpu", precision="compact"),
        model=model,
        overlap="forward",
    )

    torch.manual_seed(0)
    for step in range(args.steps):
        # The model gets the step's whole batch: there is no loop over micro-batches.
        batch = sequences[torch.randint(len(sequences), (args.batch_size,))]
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}")

    sw.export(args.out, model)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
