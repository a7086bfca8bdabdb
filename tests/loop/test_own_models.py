"""A user's own model and loader get what the built-in language models get."""

import json

import pytest
import torch

import sweep
from sweep.analysis.findings.diagnosis import diagnose
from sweep.config.request import Request
from sweep.job.planning import plan_for
from sweep.records.record import Facts
from sweep.speed.structure import facts_of, find_head, find_layers
from sweep.trial.memory import loader_room
from sweep.trial.stopwatch import compiled_graphs
from tests import workloads
from tests.command_line import QUICK, rows, workload

STUDY = ("tune", *QUICK, "compile=false", "tune.repeats=1")


def test_layers_are_found_so_that_checkpointing_makes_it_fit(command, tmp_path):
    batch = ("batch_size=2", "accumulation=1", "memory_cap=8MiB")
    output = command(*STUDY, *workload("unnamed_parts"), *batch, f"out={tmp_path}")
    best = json.loads((tmp_path / "best.json").read_text())
    assert best["config"]["activation_checkpointing"]
    assert "Proof: the same over" in output
    assert "Training _Decoder, with AdamW in fp32." in output
    assert "channels_last (needs convolutions" in output
    assert "gave no gradient to unused" in output


def test_a_head_of_any_name_gets_the_fused_loss(measure):
    plain, fused = (measure(*workload("unnamed_parts"), f"fused_loss={on}") for on in (False, True))
    assert fused.first_loss == pytest.approx(plain.first_loss, rel=1e-5), fused.message


def test_a_head_is_found_inside_a_wrapper_and_not_guessed_among_several():
    nn = torch.nn
    inner = nn.ModuleDict({"lm_head": nn.Linear(4, 9)})
    assert find_head(nn.ModuleDict({"gpt": inner})) is inner.lm_head
    assert find_head(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9), nn.Linear(4, 9))) is None


def test_muon_keeps_the_released_groups_where_the_head_has_another_name(build):
    training = build(*workload("unnamed_parts"), "optimizer=muon")
    weight, groups = training.caller.model.output.weight, training.step.setup.optimizer.param_groups
    assert [g["hidden"] for g in groups if any(p is weight for p in g["params"])] == [True]


def test_a_setting_that_changes_this_models_gradients_cannot_win(command, tmp_path):
    batch = ("batch_size=2", "accumulation=1", "memory_cap=8MiB", "fused_loss=false")
    model = workload("unnamed_parts", stateful=True)
    output = command(*STUDY, *model, *batch, f"out={tmp_path}", status=1)
    assert "cannot win, because it would change" in output and "more than rounding" in output
    assert not (tmp_path / "best.yaml").exists()


def test_a_loss_that_calls_the_models_children_is_compiled(measure):
    record = measure(*workload("towers"), "compile=true")
    assert record.ok, record.message


def test_compiled_children_do_not_break_the_models_own_graph(build):
    training = build(*workload("unnamed_parts"), "compile=true")
    before = compiled_graphs()
    training.step(training.feed.steps(), lambda phase: None)
    assert compiled_graphs() - before == 1


@pytest.mark.parametrize("noise", [0.0, 0.2])
@pytest.mark.parametrize("coupled", [True, False])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_contrastive_loss_is_warned_of(measure, coupled, noise, device):
    model = workload("towers", coupled=coupled, noise=noise)
    warnings = measure(*model, f"device={device}").warnings
    assert ("split_changes_loss" in warnings) == coupled


@pytest.mark.parametrize(
    ("options", "is_warned_of"),
    [({}, True), ({"weighted": True}, False), ({"weighted": True, "noise": 0.5}, False)],
)
def test_an_unweighted_mean_over_tokens_is_warned_of(command, tmp_path, options, is_warned_of):
    batch = ("global_batch_size=16", "batch_size=2,16")
    words = (*workload("tagged", **options), *batch, "data.workers=0")
    output = command(*STUDY, *words, f"out={tmp_path}")
    assert "Recommended: batch_size=16" in output
    assert ("a step's gradients differ" in output) == is_warned_of


@pytest.mark.parametrize("batch", [(), ("global_batch_size=[4,500]",), ("accumulation=2",)])
def test_no_batch_is_larger_than_the_data_set(command, tmp_path, batch):
    model = workload("towers", coupled=False)
    command(*STUDY, *model, *batch, "data.workers=0", f"out={tmp_path}")
    assert rows(tmp_path).query("role != 'baseline'").global_batch_size.max() <= 20


def test_no_batch_is_larger_than_a_stream_that_knows_its_length(command, tmp_path):
    output = command(*STUDY, *workload("streamed", sized=True), f"out={tmp_path}")
    assert rows(tmp_path).global_batch_size.max() <= 50
    assert "Traceback" not in output


@pytest.mark.parametrize(("workers", "choices"), [("0", 1), ("2", 2), ("0,2", 2)])
def test_prefetching_is_searched_only_where_there_may_be_workers(workers, choices):
    request = Request([f"data.workers={workers}"])
    facts = Facts(parameters=1, trainable_parameters=1, worker_counts=(0, 1, 2))
    space = plan_for(request, request.first, request.swept).space(facts, on_gpu=False)
    assert len(space.choices["data.prefetch"]) == choices


@pytest.mark.parametrize(
    ("cores", "ranks", "most"), [(2, 1, 2), (4, 1, 4), (16, 1, 15), (16, 2, 7)]
)
def test_of_many_cores_one_is_left_to_the_training_process(monkeypatch, cores, ranks, most):
    monkeypatch.setattr(loader_room, "host_cores", lambda: cores)
    monkeypatch.setattr(loader_room, "host_memory", lambda: (2**40, 2**40))
    assert max(loader_room.worker_counts(1, ranks)) == most


def test_an_iterable_data_set_and_an_own_optimizer(shared_launcher, undrawn_plots, tmp_path):
    model = workload("streamed", own_optimizer=True)
    (row,) = sweep.run(
        *QUICK, *model, "accumulation=3", out=tmp_path, quiet=True
    ).table.itertuples()
    assert (row.status, row.optimizer, row.global_batch_size) == ("ok", "RMSprop", 24)
    assert row.optimizer_gib * 2**30 == pytest.approx(650 * 4, rel=0.01)  # one moment, not two
    assert "Workload.optimizer" in (tmp_path / "export/plain_loop.py").read_text()


def test_a_batch_of_a_stream_may_span_two_passes(build):
    micros = build(*workload("streamed"), "batch_size=20").feed.steps()
    batches = [next(micros).batch.data[0][:, 0] for _ in range(5)]
    assert (torch.cat(batches) * 50).round().tolist() == [*range(50)] * 2


def test_a_stream_that_cannot_fill_a_batch_says_so(measure):
    assert "fewer than 64 examples" in measure(*workload("streamed"), "batch_size=64").message


def test_a_data_loader_points_to_tuning_the_script():
    loader = torch.utils.data.DataLoader(range(4))
    with pytest.raises(sweep.BadInput, match="sweep tune -- python"):
        sweep.Workload(model=torch.nn.Linear(1, 1), loss=print, dataset=loader)


def test_a_starved_loader_is_named_and_gets_workers(command, tmp_path):
    slow = (*workload("loaded", seconds=0.004), "batch_size=8", "accumulation=1")
    output = command(*STUDY, *slow, f"out={tmp_path}")
    assert json.loads((tmp_path / "best.json").read_text())["config"]["data"]["workers"] >= 1
    assert "The main limit is data" in output
    assert "With no waiting" in output


def test_the_last_trial_allowed_tries_the_leader_without_its_workers(command, tmp_path):
    slow = (*workload("loaded_and_paced"), "global_batch_size=64")
    command(*STUDY, *slow, "tune.max_trials=3", f"out={tmp_path}")
    first, last = rows(tmp_path).query("role == 'screen'").to_dict("records")
    assert (first["batch_size"] > 8, first["data.workers"] > 0) == (True, True)
    assert (last["batch_size"], last["data.workers"]) == (first["batch_size"], 0)


def test_the_loader_is_known_even_if_a_setting_cannot_apply(measure):
    record = measure(*workload("loaded", seconds=0), "cudnn_benchmark=true")
    assert record.status == "unsupported"
    assert record.facts.worker_counts[:2] == (0, 1)


def test_prefetched_batches_do_not_flatter_a_slow_loader(measure):
    record = measure(*workload("loaded", seconds=0.004), "data.workers=2", "data.prefetch=8")
    assert record.rate < 2 / 0.004 * 1.15
    assert "waits for batches" in diagnose(record)[0]


def test_layers_may_stand_in_a_numbered_dict():
    layers = [workloads._Block(False) for _ in range(2)]
    model = torch.nn.ModuleDict({"0": layers[0], "1": layers[1]})
    assert find_layers(model) == layers
    assert sweep.Workload(model=model, loss=print, layers=model).layers == layers
    assert find_layers(torch.nn.ModuleDict({"text": layers[0], "image": layers[1]})) == []


def test_sparse_gradients_need_clipping_off(measure):
    assert "add grad_clip=null" in measure(*workload("sparse")).message
    assert measure(*workload("sparse"), "grad_clip=null").ok
    assert measure(*workload("sparse", tied=True)).ok


def test_like_layers_at_several_resolutions_do_not_share_a_graph():
    stages = [torch.nn.ModuleList(workloads._Block(False) for _ in range(2)) for _ in range(4)]
    model = torch.nn.ModuleList(stages)
    assert facts_of(model, find_layers(model), None).layers_differ


def test_blocks_are_compiled_apart_only_where_they_share_graphs():
    def differ(widths):
        layers = [workloads._Block(False) for _ in widths]
        for layer, width in zip(layers, widths, strict=True):
            layer.up = torch.nn.Linear(16, width)
        model = torch.nn.ModuleList(layers)
        return facts_of(model, find_layers(model), None).layers_differ

    assert (differ([8] * 2), differ([8, 8, 8, 9, 9, 9]), differ([8, 9, 9, 10])) == (
        False,
        False,
        True,
    )


def test_workers_never_repeat_a_data_sets_own_draws(build):
    micros = build(*workload("own_generator"), "data.workers=2").feed.steps()
    assert len({next(micros).batch.data[0][0, 0].item() for _ in range(6)}) == 6


@pytest.mark.parametrize("counts", [False, True])
def test_workers_are_held_for_a_data_set_that_counts(measure, counts):
    assert bool(measure(*workload("own_generator", counts=counts)).facts.workers_held_by) == counts
