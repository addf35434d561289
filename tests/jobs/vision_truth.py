"""What torch itself says of a model of workloads/vision_step.py, by hooks."""

import json
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent / "workloads"))
import vision_step

with torch.device("meta"):
    model = vision_step.build(sys.argv[1])
    images = torch.rand(vision_step.DEFAULT_BATCH[sys.argv[1]], 3, 224, 224)
modules = {}


def first_shape(value):
    while not isinstance(value, torch.Tensor):
        value = next(iter(value.values() if isinstance(value, dict) else value))
    return list(value.shape)


for name, module in model.named_modules():
    calls = []
    modules[name] = {
        "type": type(module).__name__,
        "parameters": sum(weight.numel() for weight in module.parameters()),
        "parameter_bytes": sum(weight.nbytes for weight in module.parameters()),
        "buffer_bytes": sum(buffer.nbytes for buffer in module.buffers()),
        "calls": calls,
    }
    module.register_forward_hook(
        lambda _, inputs, output, calls=calls: calls.append([*map(first_shape, (inputs, output))])
    )
model(images)
print(json.dumps(modules))
