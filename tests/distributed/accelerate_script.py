"""A healthy run and one that bypasses the wrapper. Each rank pickles what it saw."""

import pickle
from pathlib import Path

from accelerate import Accelerator

from ckpt_callbacks import ParamUpdateError
from ckpt_callbacks.accelerate import ParamUpdateMonitor
from tests.distributed.training import OPTIONS, Net, Outcome, adamw, batch


def run(accelerator, *, bypass=False, folder="saves"):
    model = Net()
    model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
    forward = accelerator.unwrap_model(model) if bypass else model
    try:
        with ParamUpdateMonitor(accelerator, model, optimizer, **OPTIONS) as monitor:
            for number in range(1, 17):
                with accelerator.accumulate(model):
                    accelerator.backward(forward(batch(number)))
                    optimizer.step()
                    optimizer.zero_grad()
                monitor.step()
                if number % 8 == 0:
                    accelerator.save_state(f"{folder}/step-{number // 2}")
    except ParamUpdateError as error:
        return Outcome.of(monitor, error)
    return Outcome.of(monitor)


if __name__ == "__main__":
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    outcomes = [run(accelerator), run(accelerator, bypass=True)]
    Path(f"rank-{accelerator.process_index}.pickle").write_bytes(pickle.dumps(outcomes))
    accelerator.end_training()
