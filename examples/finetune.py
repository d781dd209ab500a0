"""Fine-tune a small language model twice, stock and with opkiln, and print both loss curves.

Needs torch and transformers. The text is Python's own reference manual.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opkiln


def load_batches(model_name: str, count: int, batch_size: int, length: int) -> torch.Tensor:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokens = AutoTokenizer.from_pretrained(model_name)(text, verbose=False)["input_ids"]
    needed = count * batch_size * length
    if needed > len(tokens):
        raise SystemExit(f"That needs {needed} tokens, but the text has {len(tokens)}. Use fewer or shorter batches.")
    return torch.tensor(tokens[:needed]).view(count, batch_size, length)


def finetune(arguments: argparse.Namespace, batches: torch.Tensor, use_opkiln: bool) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).train()
    if use_opkiln and not arguments.no_patch:
        print(opkiln.patch(model))
    adamw = opkiln.optim.AdamW if use_opkiln else torch.optim.AdamW
    optimizer = adamw(model.parameters(), lr=arguments.lr)

    torch.manual_seed(0)  # the same dropout in both runs
    losses = []
    for step in range(arguments.steps):
        batch = batches[step % len(batches)]
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
    parser.add_argument("--steps", type=positive, default=8)
    parser.add_argument("--batches", type=positive, default=2, help="how many batches the steps cycle through")
    parser.add_argument("--batch-size", type=positive, default=2)
    parser.add_argument("--length", type=positive, default=64, help="tokens in each sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--no-patch", action="store_true", help="use only opkiln's optimizer")
    arguments = parser.parse_args()

    batches = load_batches(arguments.model, arguments.batches, arguments.batch_size, arguments.length)
    stock = finetune(arguments, batches, use_opkiln=False)
    fused = finetune(arguments, batches, use_opkiln=True)
    print(f"{'step':>4} {'stock':>9} {'opkiln':>9}")
    for step, (stock_loss, fused_loss) in enumerate(zip(stock, fused, strict=True), start=1):
        print(f"{step:4} {stock_loss:9.5f} {fused_loss:9.5f}")


if __name__ == "__main__":
    main()
