"""One rank of the jobs in test_zero.py: zero_worker.py JOB FOLDER. It saves what it finds in FOLDER/JOB-RANK."""

import os
import sys
from functools import partial
from pathlib import Path

import deepspeed
import pytest
import torch

import opkiln
from intercepting import counted_launches
from opkiln import optim

JOB, FOLDER, RANK = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def adamw(**params):
    optimizer = {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1, **params}}
    return {"optimizer": optimizer, "gradient_clipping": 0.1}


# DeepSpeed's float32 bias correction is off by 1 part in 10^5, which tips many roundings to bfloat16. With these
# betas it is exact.
BF16 = {**adamw(betas=(0.5, 0.75)), "bf16": {"enabled": True}}
RUNS = {"2": (2, adamw()), "3": (3, adamw()), "3-bf16": (3, BF16)}


def start(stage, zero=OFFLOAD, make_optimizer=None, as_factory=False, **config):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(24, 64), torch.nn.Tanh(), torch.nn.Linear(64, 16))
    groups = [{"params": list(model[0].parameters())}, {"params": list(model[2].parameters()), "lr": 0.02}]
    zero = {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096, **zero}
    config |= {"train_micro_batch_size_per_gpu": 16, "zero_optimization": zero}
    optimizer = make_optimizer if as_factory or make_optimizer is None else make_optimizer(groups)
    return deepspeed.initialize(model=model, model_parameters=groups, optimizer=optimizer, config=config)[0]


def train(engine, steps, by_opkiln):
    losses = []
    for step in steps:
        x = torch.randn(16, 24, generator=torch.Generator().manual_seed(2 * step + RANK))
        loss = (engine(x.to(engine.get_data_types()[0])).float() - x[:, :16].sin()).square().mean()
        engine.backward(loss)
        LAUNCHED.clear()
        engine.step()
        assert len(LAUNCHED) >= 2 if by_opkiln else not LAUNCHED  # a kernel for each group
        losses.append(loss.item())
    return losses


def from_scratch(name, stage, config, by_opkiln):
    engine = start(stage, **config)
    assert type(engine.basic_optimizer) is deepspeed.ops.adam.DeepSpeedCPUAdam
    losses = train(engine, range(6), by_opkiln)
    engine.save_checkpoint(FOLDER / f"{JOB}-{name}.saved")
    return losses + train(engine, range(6, 12), by_opkiln)


def resumed(saved, stage, config, by_opkiln):
    engine = start(stage, **config)
    assert engine.load_checkpoint(FOLDER / f"{saved}.saved")[0]
    return train(engine, range(6, 12), by_opkiln)


def stock():
    return {name: from_scratch(name, *run, False) for name, run in RUNS.items()}


def stock_resumed():
    return {name: resumed(f"ours-{name}", *run, False) for name, run in RUNS.items()}


def ours():
    found = {name: from_scratch(name, *run, True) for name, run in RUNS.items()}
    found |= {f"resumed {name}": resumed(f"stock-{name}", *run, True) for name, run in RUNS.items()}

    quantized = {"zero_quantized_weights": True, "stage3_param_persistence_threshold": 0, **OFFLOAD}
    engine = start(3, quantized, **BF16)
    found["quantized"] = train(engine, range(12), True)
    LAUNCHED.clear()
    engine(torch.zeros(1, 24, dtype=torch.bfloat16))
    assert LAUNCHED

    allowed = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    for stage in (2, 3):
        for name, options in {"Adam": {}, "AdamW": {}, "Adagrad": {}, "SGD": {"momentum": 0.9}}.items():
            mine, torchs = (partial(getattr(each, name), lr=0.01, **options) for each in (optim, torch.optim))
            zero = {} if name == "Adam" else OFFLOAD
            engine = start(stage, zero, mine, as_factory=name == "SGD")
            losses = train(engine, range(3), True)
            engine.save_checkpoint(FOLDER / f"{name}{stage}.saved")
            engine = start(stage, zero, mine)
            engine.load_checkpoint(FOLDER / f"{name}{stage}.saved")
            losses += train(engine, range(3, 6), True)
            found[name, stage] = losses, train(start(stage, zero, torchs, **allowed), range(6), False)
        lion = {"lr": 0.01, "betas": (0.9, 0.99)}
        engines = (
            start(stage, OFFLOAD, partial(optim.Lion, **lion)),
            start(stage, optimizer={"type": "Lion", "params": lion}),
        )
        found["Lion", stage] = [train(engine, range(6), True) for engine in engines]
    with pytest.warns(UserWarning, match="one trust ratio for each rank's slice"):
        found["Lamb"] = train(start(2, OFFLOAD, partial(optim.Lamb, lr=0.05)), range(12), True)
    with pytest.raises(opkiln.ArgumentError, match="gradient_clipping"):
        start(2, OFFLOAD, partial(optim.AdamW, max_grad_norm=1.0))

    found["built shm"] = hasattr(torch.ops.deepspeed, "inference_all_reduce_")
    return found


def shared_memory():
    deepspeed.init_distributed("gloo")
    backend = deepspeed.comm.comm.cdb
    alone = [torch.distributed.new_group([rank]) for rank in range(2)][RANK]
    values = torch.arange(100.0) * (RANK + 1)
    if RANK == 0:
        deepspeed.comm.inference_all_reduce(values, group=alone)
    assert backend.shm_comm_op is None
    for _ in range(2):
        deepspeed.comm.inference_all_reduce(values)
    return {"values": values, "library": backend.shm_comm_op.__file__}


if __name__ == "__main__":
    if JOB.startswith("stock"):
        # Training does not use this op, and it is slow to build.
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    with counted_launches() as LAUNCHED:
        torch.save(globals()[JOB](), FOLDER / f"{JOB}-{RANK}")
    torch.distributed.destroy_process_group()
