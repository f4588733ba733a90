import signal
import subprocess
import sys
import time
from itertools import count

import numpy as np
import pytest
from toy_systems import create_dataset, simulate_duffing, simulate_varied_springs

import koopman_ros as kr
from koopman_ros.io.files import write_atomically
from koopman_ros.training.core.serialization import deserialize_tree, serialize_tree
from koopman_ros.training.engine import checkpoint
from koopman_ros.training.engine.round_runner import RoundRunner
from koopman_ros.training.koopman import estimator
from koopman_ros.training.networks.gradient_learner import GradientLearner

SMALL_NETWORK = {"width": 16, "depth": 1, "history": 2, "horizon": 10}

# The command, in a process that sends itself a signal, twice, after a given step.
SELF_SIGNALLING_SCRIPT = """
import os, sys
from koopman_ros.cli.main import main
from koopman_ros.training.engine import checkpoint
from koopman_ros.training.engine.round_runner import RoundRunner

signal_number = int(sys.argv.pop())
checkpoint.MIN_INTERVAL = float(sys.argv.pop())
checkpoint.MAX_TIME_FRACTION = 1

def send_signals(runner, *_):
    if runner.step_count == 40:
        os.kill(os.getpid(), signal_number)
        os.kill(os.getpid(), signal_number)

RoundRunner._report_step = send_signals
main()
"""


class SimulatedCrashError(Exception):
    pass


@pytest.fixture
def crash_training(monkeypatch, tmp_path):
    """Runs a training call up to a step, writes a checkpoint there, and crashes."""

    def run_until_crash(call, stage_name, checkpoint_step):
        steps = count(1)

        def crash_after_checkpoint(runner, selection, _):
            if selection.stage_name != stage_name:
                return
            step = next(steps)
            if step == checkpoint_step:
                runner.checkpoint.next_write_time = 0
            elif step > checkpoint_step:
                raise SimulatedCrashError

        with monkeypatch.context() as patch, pytest.raises(SimulatedCrashError):
            patch.setattr(RoundRunner, "_report_step", crash_after_checkpoint)
            call(checkpoint=tmp_path / "run")
        return tmp_path / "run"

    return run_until_crash


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(GradientLearner, "first_round_steps", 80)
    monkeypatch.setattr(GradientLearner, "max_round_count", 2)


def assert_same_model(actual_model, expected_model):
    actual = actual_model.to_arrays()
    expected = expected_model.to_arrays()
    assert actual_model.scores["curve"]
    assert actual.description == expected.description
    for name, array in actual.arrays.items():
        np.testing.assert_array_equal(array, expected.arrays[name], name)


@pytest.mark.parametrize(("signal_number", "interval"), [(signal.SIGKILL, 0), (signal.SIGTERM, 1000)])
def test_a_killed_command_resumes_and_gives_the_same_model(tmp_path, signal_number, interval):
    states, inputs = (part[0] for part in simulate_duffing(episodes=1, steps=600))
    table = np.column_stack([0.1 * np.arange(600), states, inputs])
    np.savetxt(log := tmp_path / "log.csv", table, delimiter=",", header="time,x,v,force", comments="")
    (config := tmp_path / "c.yaml").write_text(
        str(SMALL_NETWORK | {"kind": "neural", "optimiser": "soap", "steps": 90})
    )
    out = tmp_path / "model"
    arguments = list(map(str, ["train", log, "--inputs", "force", "--config", config, "--out", out]))
    killed = subprocess.run(
        [sys.executable, "-c", SELF_SIGNALLING_SCRIPT, *arguments, str(interval), str(int(signal_number))]
    )
    assert killed.returncode == -signal_number and not out.exists()

    resumed = subprocess.run(
        [sys.executable, "-m", "koopman_ros", *arguments], capture_output=True, text=True
    )
    assert f"Resuming from {out}.checkpoint" in resumed.stderr
    assert_same_model(kr.load(out), kr.train(kr.read(log, inputs="force"), config=config))
    assert sorted(tmp_path.iterdir()) == [config, log, out]


def test_a_koopman_model_resumes_while_its_teacher_learns_and_after(
    crash_training, short_rounds, monkeypatch
):
    monkeypatch.setattr("koopman_ros.training.networks.distillation.MAX_CHUNK_ROW_COUNT", 3000)
    monkeypatch.setattr(estimator, "TEACHER_ROUND_COUNT", 1)
    data = create_dataset(*simulate_duffing(episodes=50))
    teachers = []

    def create_sampler(problem, teacher, sampler_class=estimator.DistillationSampler):
        teachers.append(teacher)
        return sampler_class(problem, teacher)

    monkeypatch.setattr(estimator, "DistillationSampler", create_sampler)

    def train_model(**options):
        return kr.train(data, order=12, optimiser="soap", learning_rate=0.03, **SMALL_NETWORK, **options)

    uninterrupted = train_model()
    crash_training(train_model, "teacher", 10)
    assert_same_model(train_model(checkpoint=crash_training(train_model, "koopman", 100)), uninterrupted)
    assert all(teachers)


def test_a_model_resumes_while_it_trains_its_context_encoder(crash_training, monkeypatch):
    monkeypatch.setattr("koopman_ros.training.neural.context.TRIAL_STEP_COUNT", 100)
    monkeypatch.setattr("koopman_ros.training.networks.candidates.SHORT_HISTORY_FEATURE_COUNT", 0)

    def train_model(**options):
        data = create_dataset(*simulate_varied_springs())
        return kr.train(data, "neural", optimiser="soap", width=32, depth=2, horizon=10, steps=200, **options)

    resumed = train_model(checkpoint=crash_training(train_model, "neural", 150))
    assert_same_model(resumed, train_model())
    assert resumed.dynamics.context_encoder


def test_the_best_compact_model_is_still_refitted(crash_training):
    data = create_dataset(*simulate_duffing(episodes=1, steps=300))

    def train_model(**options):
        return kr.train(data, "neural", order=2, steps=12, horizon=10, history=1, **options)

    # By then the first candidate has won, and the second is under way.
    resumed = train_model(checkpoint=crash_training(train_model, "neural", 15))
    assert_same_model(resumed, train_model())
    assert "refitted" in resumed.notes[1]


def test_fine_tuning_resumes(crash_training):
    model = kr.train(
        create_dataset(*simulate_duffing()), "neural", optimiser="soap", steps=300, **SMALL_NETWORK
    )
    states, inputs = simulate_duffing(1)

    def fine_tune_model(model=model, **options):
        return kr.fine_tune(model, create_dataset(states, -inputs), steps=20, **options)

    file, uninterrupted = crash_training(fine_tune_model, "fine-tuning", 30), fine_tune_model()
    with pytest.raises(kr.KoopmanError, match="other data"):
        fine_tune_model(uninterrupted, checkpoint=file)
    assert_same_model(fine_tune_model(checkpoint=file), uninterrupted)
    assert not file.exists()


def test_a_checkpoint_that_was_being_written_is_deleted(tmp_path):
    writing = write_atomically(tmp_path / "run")  # never left, as after a kill
    writing.__enter__().write_bytes(b"half")
    kr.train(create_dataset(*simulate_duffing()), "linear", checkpoint=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_another_runs_checkpoint_is_neither_used_nor_touched(crash_training):
    def train_model(data=None, **options):
        return kr.train(
            create_dataset(*simulate_duffing(data or 0)),
            "neural",
            optimiser="soap",
            steps=20,
            **SMALL_NETWORK,
            **options,
        )

    file = crash_training(train_model, "neural", 5)
    written = file.read_bytes()
    for content, change, cause in [
        (written, {"seed": 1}, "with seed 0, not 1"),
        (written, {"data": 1}, "other data"),
        (written[:-1] + bytes([written[-1] ^ 1]), {}, "damaged"),
        (written[:1000], {}, "damaged"),
    ]:
        file.write_bytes(content)
        with pytest.raises(kr.KoopmanError, match=f"{cause}.*remove it"):
            train_model(checkpoint=file, **change)
        assert file.read_bytes() == content


def test_a_budget_counts_the_time_spent_before(crash_training, monkeypatch):
    reports, clock = [], time.monotonic

    def train_model(**options):
        return kr.train(
            create_dataset(*simulate_duffing()),
            "neural",
            budget=1000,
            optimiser="soap",
            **SMALL_NETWORK,
            **options,
        )

    def count_step(learner, progress, step=GradientLearner.step):
        reports.append(progress)
        step(learner, progress)

    monkeypatch.setattr(GradientLearner, "step", count_step)
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 10 * len(reports))  # 10 s a step
    monkeypatch.setattr(checkpoint, "MIN_INTERVAL", 1e6)
    file = crash_training(train_model, "neural", 60)
    train_model(checkpoint=file)
    assert 80 < len(reports) <= 100


def test_a_short_run_writes_no_checkpoint(tmp_path, monkeypatch):
    ticks = count()
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks) / 100)  # some seconds in all
    monkeypatch.setattr(checkpoint, "write_container", None)
    model = kr.train(
        create_dataset(*simulate_duffing()), steps=50, checkpoint=tmp_path / "run", **SMALL_NETWORK
    )
    assert model.scores["curve"] and not list(tmp_path.iterdir())


def test_serialization_preserves_types_and_memory_order():
    columns = np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0)
    value = {(1, 2): [np.float32(0.1), np.inf, 2**100, None], "a": (columns, np.empty((0, 3), complex))}
    actual = deserialize_tree(*serialize_tree(value))
    np.testing.assert_equal(actual, value)
    assert actual["a"][0].strides == columns.strides and type(actual[1, 2][0]) is np.float32


@pytest.mark.parametrize("saved_with_bfloat16", [True, False])
def test_a_run_resumes_on_a_cpu_that_differs_in_bfloat16(
    crash_training, monkeypatch, caplog, saved_with_bfloat16
):
    def train_model(has_bfloat16, **options):
        monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
        settings = SMALL_NETWORK | {"width": 96, "optimiser": "soap", "steps": 30}
        return kr.train(create_dataset(*simulate_duffing()), "neural", **settings, **options)

    path = crash_training(lambda **options: train_model(saved_with_bfloat16, **options), "neural", 10)
    resumed = train_model(not saved_with_bfloat16, checkpoint=path)
    assert "Resuming from" in caplog.text
    assert resumed.scores["loss"] == pytest.approx(train_model(False).scores["loss"], rel=0.1)


def test_serialization_stores_a_shared_array_once():
    shared = np.arange(1000.0)
    stored = serialize_tree([shared, shared[:], shared + 1])
    assert len(stored.arrays) == 2
    np.testing.assert_equal(deserialize_tree(*stored), [shared, shared, shared + 1])
