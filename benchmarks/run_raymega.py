"""raymega as a timed trainer: an ordinary run, with its data and logging. `trainers.py` starts it."""

import json
import sys
from dataclasses import dataclass

from turns import Gate, Spec

import raymega


@dataclass(frozen=True)
class GatedTask:
    """A task's head is the one part of a step that a user supplies, so the loop itself needs no hook."""

    task: object
    spec: Spec

    def load(self, config):
        return self.task.load(config)

    def head(self, model, tensor, kernels):
        head, gate = self.task.head(model, tensor, kernels), Gate(self.spec, kernels.device)
        head.register_forward_pre_hook(lambda module, args: gate())
        return head


if __name__ == "__main__":
    spec = Spec(**json.loads(sys.argv[1]))
    config, task = spec.load()
    raymega.train(config, task=GatedTask(task, spec))
