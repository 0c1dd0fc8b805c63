"""The private parts of Ray that raymega leans on. If this fails after an upgrade, start in launch/ray/train.py."""

import inspect

import pytest


def parameters(function):
    return set(inspect.signature(function).parameters)


@pytest.fixture
def train():
    from raymega.launch.ray import train

    return train


def test_the_overridden_methods_exist_and_are_called(train):
    assert "self._create_placement_group(" in inspect.getsource(train.WorkerGroup._start_impl)
    assert "self._create_workers(" in inspect.getsource(train.WorkerGroup._start_impl)
    assert {"starting_world_rank", "world_size"} <= parameters(train.WorkerGroup._create_workers)
    assert "self.worker_group_cls.create(" in inspect.getsource(train.TrainController._start_worker_group)
    assert "self._maybe_send_resource_request(" in inspect.getsource(train.FixedScalingPolicy)
    assert "SynchronizationActor.options(" in inspect.getsource(train.WorkerGroup._start_impl)
    assert hasattr(train.FixedScalingPolicy, "after_controller_start")
    assert hasattr(train.DataParallelTrainer, "_get_train_func")


def test_the_controller_takes_our_policies_and_settings(train):
    from ray.train.v2._internal.constants import ENV_VARS_TO_PROPAGATE

    wanted = {"train_fn_ref", "train_run_context", "scaling_policy", "failure_policy"}
    assert wanted <= parameters(train.TrainController.__init__)
    assert "FailureDecision.NOOP" in inspect.getsource(train.TrainController._execute_failure_decision)
    assert train._SETTINGS.keys() <= ENV_VARS_TO_PROPAGATE
