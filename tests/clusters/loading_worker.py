"""One of four ranks of test_loading.py. Each has a cache of its own, and only ranks 1 and 2 have a compiler."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import opkiln
from opkiln import lang as kl

dist.init_process_group("gloo")
RANK = dist.get_rank()
os.environ["OPKILN_CACHE_DIR"] += str(RANK)
if RANK in (0, 3):
    del os.environ["CC"]
    os.environ["PATH"] = ""
found = {}


def scaling(factor):
    @opkiln.op(standard=[{"x": kl.float32}])
    def scaled(x: kl.Tensor):
        return kl.stop_gradient(factor * x)

    return scaled


def attempt(name, op, **options):
    try:
        loaded = opkiln.distributed.load(op, **options)
    except opkiln.BuildError as error:
        found[name] = str(error)
    else:
        found[name] = [each(torch.ones(1)).item() for each in ([loaded] if options.get("target") else [loaded, op])]


attempt("one target", scaling(2))
attempt("two targets", scaling(3), target=sys.argv[2] if RANK >= 2 else None)
attempt("failing", scaling(12345))
attempt("misspelt", scaling(5), target="nonsense" if RANK == 3 else None)
toolless, pair = dist.new_group([0, 3]), dist.new_group([2, 3])
if RANK in (0, 3):
    attempt("no compiler", scaling(6), group=toolless)
if RANK in (2, 3):
    attempt("subgroup", scaling(7), group=pair)
Path(sys.argv[1], f"rank{RANK}.json").write_text(json.dumps(found))
dist.barrier()
dist.destroy_process_group()
