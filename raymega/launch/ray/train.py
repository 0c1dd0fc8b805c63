"""Starting Ray Train workers that outlive each other. Every private part of Ray Train that raymega uses is here.

Stock Ray Train kills all its workers when one fails, and can then wait a minute for the dead node. Here it only
reports the loss, and the survivors are regrouped. `tests/launch/test_ray_train.py` pins the names.
"""

import asyncio
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import ray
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


class Controllers:
    """One actor on the driver's node, which runs a Ray Train controller for each cohort. The workers end with it."""

    def __init__(self, scratch: str, nsight: bool) -> None:
        self._scratch = scratch
        self._nsight = nsight
        this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        options = {"num_cpus": 0, "max_restarts": -1, "max_concurrency": 10**5, "label_selector": this_node}
        host: Any = ray.remote(_Host)
        self._actor = host.options(**options, runtime_env={"env_vars": _SETTINGS}).remote()

    def start_workers(
        self,
        function: Callable[[], None],
        placement_groups: Sequence[PlacementGroup],
        resources: Mapping[str, float],
        on_death: Callable[[int, str], None],
    ) -> "ray.ObjectRef[str]":
        """Run `function` in a Ray Train worker in each group. `on_death` is called, in the actor, for each loss.

        The result is for `why_given_up`.
        """
        environment = _NSIGHT if self._nsight else None
        # Ray's annotations still name the older config classes.
        run_config: Any = RunConfig(storage_path=tempfile.mkdtemp(dir=self._scratch), worker_runtime_env=environment)
        scaling = ScalingConfig(
            num_workers=len(placement_groups), use_gpu="GPU" in resources, resources_per_worker=dict(resources)
        )
        trainer: Any = DataParallelTrainer(function, scaling_config=scaling, run_config=run_config)
        return self._actor.control.remote(
            placement_groups,
            train_fn=trainer._get_train_func(),
            train_run_context=trainer.train_run_context,
            scaling_policy=_PlacedScalingPolicy(trainer.scaling_config),
            failure_policy=_ReportDeathsPolicy(on_death, len(placement_groups)),
        )

    def close(self) -> None:
        ray.kill(self._actor)


def why_given_up(result: "ray.ObjectRef[str]") -> str | None:
    """Return why a controller gave up, or None while it runs."""
    ready, _ = ray.wait([result], timeout=0)
    if not ready:
        return None
    try:
        return ray.get(result)
    except ray.exceptions.RayError as error:
        return str(error)


class _Host:
    async def control(self, placement_groups: Sequence[PlacementGroup], train_fn: Any, **arguments: Any) -> str:
        def run() -> str:
            controller = _Controller(placement_groups, train_fn_ref=ObjectRefWrapper(train_fn), **arguments)
            asyncio.run(controller.run())
            return str(controller.get_training_failed_error())

        with ThreadPoolExecutor(1) as thread:  # a controller blocks its event loop while it starts and polls workers
            return await asyncio.wrap_future(thread.submit(run))


class _Controller(TrainController):
    def __init__(self, placement_groups: Sequence[PlacementGroup], **arguments: Any) -> None:
        class PlacedWorkerGroup(WorkerGroup):
            """Each worker has a placement group of its own, so that its room can be given back alone."""

            def _create_placement_group(self, *_: Any) -> DefaultPlacementGroupHandle:
                return DefaultPlacementGroupHandle(placement_groups[0])

            def _create_workers(self, *arguments: Any, **options: Any) -> list[Any]:
                count, _, resources = arguments
                create = super()._create_workers

                def create_one(index: int) -> Any:
                    return create(1, placement_groups[index], resources, starting_world_rank=index, world_size=count)[0]

                with ThreadPoolExecutor(count) as threads:
                    return list(threads.map(create_one, range(count)))

        self.worker_group_cls = PlacedWorkerGroup
        # This actor serves `ray.train.report`, which no worker calls, and would cost a process and its imports.
        absent = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=lambda **_: "absent"))
        vars(sys.modules[WorkerGroup.__module__])["SynchronizationActor"] = absent
        super().__init__(**arguments)


class _PlacedScalingPolicy(FixedScalingPolicy):
    """The driver has the resources already, and speaks to the autoscaler itself."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _ReportDeathsPolicy(FailurePolicy):
    """Reports each dead worker once, and leaves the others running. With the last of them, the controller ends."""

    def __init__(self, on_death: Callable[[int, str], None], num_workers: int) -> None:
        self._num_workers = num_workers
        self._on_death = on_death
        self._reported: set[int] = set()

    def make_decision(self, training_failed_error: Any) -> FailureDecision:
        failures = getattr(training_failed_error, "worker_failures", None)
        if failures is None:
            return FailureDecision.RAISE  # the workers never started
        for index in failures.keys() - self._reported:
            self._reported.add(index)
            self._on_death(index, str(failures[index]))
        return FailureDecision.NOOP if len(self._reported) < self._num_workers else FailureDecision.RAISE
