"""One rank of several fails. The incident must name it, and not those who waited for it."""

import pytest

from kit.runs import KILL, STOP, sample_of

CLUSTER = {"learners": 2, "shard": True}
PASS = "headway.learner.learner:Learner._policy_share"
SPIN = "def stuck():\n    while True: pass\nstuck()"
TOO_MUCH = "import torch; torch.empty(2**60, dtype=torch.uint8)"


def on_rank_1(at, do, **more):
    return [{"at": at, "do": do, "rank": "1"} | more]


def assert_same_learning(project, unbroken):
    assert [line["reward"] for line in project.metrics] == [line["reward"] for line in unbroken.metrics[:3]]
    assert project.metrics[-1]["grad_norm"] == pytest.approx(unbroken.metrics[2]["grad_norm"], rel=0.01)


@pytest.mark.parametrize(
    ("fault", "do"),
    sample_of([("is killed", KILL), ("is frozen", STOP), ("spins", SPIN)], ("spins", SPIN)),
    ids=range(3),
)
def test_the_culprit_is_named(project, unbroken, drill, fault, do):
    command = project.run(cluster=CLUSTER, steps=3, faults=on_rank_1(PASS, do, call=2))
    assert len(project.incidents) == 1
    incident = project.incident("learner-*")
    assert "The learner (rank 1, pid" in incident
    assert "the learner (rank 0, pid" in incident.partition("The other ranks")[2]
    assert_same_learning(project, unbroken)
    drill(f"One of two ranks {fault}", command, "rank 1", within=1 if do == KILL else 6)


@pytest.mark.slow
def test_a_rank_that_waits_for_a_slow_one_is_no_alarm(project):
    slow = on_rank_1("headway.models.policy:_tick_both_ways", "time.sleep(1)", call=200, times=10)
    project.run(cluster={"learners": 2}, steps=3, faults=slow)
    assert project.incidents == []


@pytest.mark.slow
def test_a_rank_that_blocks_in_the_trial_is_named_before_any_model_loads(project, drill):
    faults = on_rank_1("headway.distributed.process_group:ProcessGroup.sum", "time.sleep(999)")
    faults.append({"at": "headway.models.loading:load", "do": "pass", "never": True})
    command = project.run(
        code=3, cluster=CLUSTER, recovery={"restarts": 0}, faults=faults, env={"NCCL_P2P_DISABLE": "1"}
    )
    assert "NCCL_P2P_DISABLE=1" in project.incident("gave-up-learner")
    drill("A rank blocks in the trial collective (`restarts = 0`)", command, "rank 1.* a first collective", within=6)


@pytest.mark.slow
def test_one_ranks_lack_of_memory_ends_in_sequence_parallelism(project, unbroken, drill):
    unless_split = f"if not args[0].policy.split_between: {TOO_MUCH}"
    memory = {"micro_batch_tokens": 1, "activation_checkpointing": True}
    command = project.run(cluster=CLUSTER, steps=3, memory=memory, faults=on_rank_1(PASS, unless_split, times=999))
    assert_same_learning(project, unbroken)
    drill("One sequence does not fit on one of two ranks", command, "sequence_parallel = true")


@pytest.mark.slow
def test_ranks_that_report_as_seldom_as_a_large_gangs_still_name_the_culprit(project):
    as_if_many = "import headway.runtime.supervision.gang as gang; gang._RANKS_AT_FULL_RATE = 1"
    faults = [{"at": "headway.learner.client.client:LearnerClient.start", "do": as_if_many}]
    faults += on_rank_1(PASS, f"assert os.environ['HEADWAY_SPARSENESS'] == '2'; {STOP}", call=2)
    project.run(cluster=CLUSTER, steps=3, deadlines={"stall": 8}, faults=faults)
    assert "The learner (rank 1, pid" in project.incident("learner-frozen*")
    assert len(project.incidents) == 1
