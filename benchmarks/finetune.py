"""Fine-tunes a Hugging Face model twice: stock with torch's fused AdamW, and patched with opkiln's.

Each has its own process, whose peak resident memory is reported. They take turns, a step at a time.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from multiprocessing.connection import Connection
from pydoc_data.topics import topics

import torch
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer

import opkiln

BATCH, CONTEXT = 4, 512


def train(name: str, fused: bool, steps: int, pipe: Connection) -> None:
    text = "\n".join(topics[topic] for topic in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    if fused:
        opkiln.patch(model)
        optimizer: torch.optim.Optimizer = opkiln.optim.AdamW(model.parameters(), lr=5e-5)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    torch.manual_seed(0)
    pipe.send("ready")
    for batch in tokens[: steps * BATCH * CONTEXT].view(steps, BATCH, CONTEXT):
        pipe.recv()
        started = time.perf_counter()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        pipe.send((loss.item(), time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()

    pipes, workers, context = {}, [], multiprocessing.get_context("spawn")
    for name in ("stock", "opkiln"):
        pipes[name], theirs = context.Pipe()
        workers.append(context.Process(target=train, args=(options.model, name == "opkiln", options.steps, theirs)))
        workers[-1].start()
        theirs.close()
        pipes[name].recv()
    results: dict[str, list[tuple[float, float, int]]] = {name: [] for name in pipes}
    for step in range(options.steps):
        for name, pipe in pipes.items():
            pipe.send("step")
            results[name].append(pipe.recv())
        report = (f"{name} loss {steps[-1][0]:.5f} in {steps[-1][1]:.1f} s" for name, steps in results.items())
        print(f"step {step + 1}: {', '.join(report)}", flush=True)

    for worker in workers:
        worker.join()

    # The first step also makes the optimizer's state.
    rows = [
        [name, BATCH * CONTEXT / statistics.median(step[1] for step in steps[1:]), steps[-1][2] / 2**20]
        for name, steps in results.items()
    ]
    rows.append(["ratio", rows[1][1] / rows[0][1], rows[1][2] / rows[0][2]])
    print(tabulate(rows, ["", "tokens per second", "peak GiB"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
