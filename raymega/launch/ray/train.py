"""Starting Ray Train workers that outlive each other. Every private part of Ray Train that raymega uses is here.

Stock Ray Train kills all its workers when one fails, and can then wait a minute for the dead node. Here it only
reports the loss, and the survivors are regrouped. `tests/launch/test_ray_train.py` pins the names.
"""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks import AcceleratorSetupCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.train.v2._internal.execution.worker_group.placement_group_handle import DefaultPlacementGroupHandle
from ray.train.v2._internal.util import ObjectRefWrapper
from ray.train.v2.api.config import RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.placement_group import PlacementGroup

_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches for drains itself
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}
# Ranks are forks of a process that the worker starts.
_NSIGHT = {"nsight": {"t": "cuda,nvtx,cublas,osrt", "trace-fork-before-exec": "true", "stop-on-exit": "true"}}


@dataclass(frozen=True)
class ControllerHandle:
    """The driver's handle on Ray Train's controller."""

    actor: Any  # killing it ends the workers
    result: ray.ObjectRef  # ready once the controller has given up

    def error(self) -> str | None:
        """Return why the controller gave up, or None while it runs."""
        ready, _ = ray.wait([self.result], timeout=0)
        if not ready:
            return None
        try:
            return str(ray.get(self.result))
        except ray.exceptions.RayError as error:
            return str(error)


def start_workers(
    function: Callable[[], None],
    placement_group: PlacementGroup,
    on_death: Callable[[int, str], None],
    scratch: str,
    nsight: bool,
) -> ControllerHandle:
    """Run `function` in a Ray Train worker on each bundle. `on_death` is called, in the controller, for each loss."""
    resources = placement_group.bundle_specs[0]
    environment = _NSIGHT if nsight else None
    # Ray's annotations still name the older config classes.
    run_config: Any = RunConfig(storage_path=tempfile.mkdtemp(dir=scratch), worker_runtime_env=environment)
    trainer: Any = DataParallelTrainer(
        function,
        backend_config=_SharedGpusConfig(),
        scaling_config=ScalingConfig(
            num_workers=placement_group.bundle_count, use_gpu="GPU" in resources, resources_per_worker=resources
        ),
        run_config=run_config,
    )
    this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    controller: Any = ray.remote(num_cpus=0, label_selector=this_node, runtime_env={"env_vars": _SETTINGS})(_Controller)
    actor = controller.remote(
        placement_group,
        train_fn_ref=ObjectRefWrapper(trainer._get_train_func()),
        train_run_context=trainer.train_run_context,
        scaling_policy=_PlacedScalingPolicy(trainer.scaling_config),
        failure_policy=_ReportDeathsPolicy(on_death),
        callbacks=[AcceleratorSetupCallback(trainer.backend_config, trainer.scaling_config)],
    )
    return ControllerHandle(actor, actor.run_and_explain.remote())


class _Controller(TrainController):
    def __init__(self, placement_group: PlacementGroup, **arguments: Any) -> None:
        class PlacedWorkerGroup(WorkerGroup):
            def _create_placement_group(self, *_: Any) -> DefaultPlacementGroupHandle:
                return DefaultPlacementGroupHandle(placement_group)

        self.worker_group_cls = PlacedWorkerGroup
        # This actor serves `ray.train.report`, which no worker calls, and would cost a process and its imports.
        absent = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=lambda **_: "absent"))
        vars(sys.modules[WorkerGroup.__module__])["SynchronizationActor"] = absent
        super().__init__(**arguments)

    async def run_and_explain(self) -> str:
        await self.run()
        return str(self.get_training_failed_error())


class _PlacedScalingPolicy(FixedScalingPolicy):
    """The driver has the resources already, and speaks to the autoscaler itself."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _ReportDeathsPolicy(FailurePolicy):
    """Reports each dead worker once, and leaves the others running."""

    def __init__(self, on_death: Callable[[int, str], None]) -> None:
        self._on_death = on_death
        self._reported: set[int] = set()

    def make_decision(self, training_failed_error: Any) -> FailureDecision:
        failures = getattr(training_failed_error, "worker_failures", None)
        if failures is None:
            return FailureDecision.RAISE  # the workers never started
        for index in failures.keys() - self._reported:
            self._reported.add(index)
            self._on_death(index, str(failures[index]))
        return FailureDecision.NOOP


class _SharedGpusBackend(Backend):
    share_cuda_visible_devices = True


@dataclass
class _SharedGpusConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpusBackend
