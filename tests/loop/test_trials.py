"""What a real worker measures."""

import json

import pytest

from sweep.analysis.table import row_of
from sweep.catalog.declaration import Situation
from sweep.catalog.settings import ATTENTION
from sweep.launch.progress import Progress
from sweep.runs.coordinator import Coordinator
from tests.command_line import LLAMA, ROOT, SENTENCES, workload, write_jsonl
from tests.conftest import trial_of

MIB = 2**20
SMALL = "num_hidden_layers:1,hidden_size:32,num_attention_heads:2,intermediate_size:32"


def test_a_trial_counts_what_it_trained(measure):
    record = measure("batch_size=4", "accumulation=3", "seq_len=16", "measure.steps=5")
    row = row_of(record)
    assert (record.status, record.steps, row["tokens_per_step"]) == ("ok", 5, 4 * 3 * 16)
    assert row["tokens_per_second"] == pytest.approx(192 / row["seconds_per_step"])
    assert row["samples_per_second"] == pytest.approx(row["tokens_per_second"] / 16)
    assert row["first_loss"] == pytest.approx(6.24, abs=0.05)  # ln 512
    memory, weights = record.memory, 4 * row["parameters"]
    assert (memory.kind, memory.weights_bytes, memory.gradients_bytes) == (
        "tensors",
        weights,
        weights,
    )
    assert memory.optimizer_bytes == pytest.approx(2 * weights, rel=0.001)
    assert weights <= memory.after_init_bytes < 4 * weights < memory.peak_bytes
    assert record.mfu is None
    assert record.environment["torch"]


def test_figures_do_not_depend_on_earlier_trials(measure):
    first = measure("batch_size=2")
    measure("batch_size=32", "precision=bf16", "seed=5", "attention=math", "seq_len=16")
    again = measure("batch_size=2")
    assert (again.first_loss, again.peak_bytes) == (first.first_loss, first.peak_bytes)


def test_the_peak_is_the_tensors_that_the_step_holds(measure):
    small, large = (measure(*workload("paced", mib_each=2), f"batch_size={n}") for n in (4, 24))
    assert large.peak_bytes - small.peak_bytes == pytest.approx(40 * MIB, rel=0.01)
    capped = measure(*workload("paced", mib_each=2), "batch_size=24", "memory_cap=40MiB")
    assert (capped.status, capped.peak_bytes) == ("oom", pytest.approx(large.peak_bytes, rel=0.01))
    assert "needs 48" in capped.message
    assert row_of(capped)["samples_per_second"] is None


def test_a_step_takes_at_least_its_work(measure):
    record = measure(*workload("paced", overhead=0.02, each=0), "accumulation=3")
    assert record.seconds_per_step >= 0.06
    assert record.unit == "samples"
    assert max(record.phase_seconds, key=record.phase_seconds.get) == "loss"
    assert record.phase_seconds.keys() == {"data", "forward", "loss", "backward", "optimizer"}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_loader_shows_as_data_wait(measure, workers):
    record = measure(*workload("loaded", seconds=0.02), f"data.workers={workers}", "batch_size=4")
    assert max(record.phase_seconds, key=record.phase_seconds.get) == "data"
    assert record.rate <= 1.15 * max(1, workers) / 0.02  # prefetched batches must not flatter it


def test_evaluation_counts_against_the_cap(measure):
    record = measure(*workload("evaluated", mib=30))
    assert record.peak_bytes > 30 * MIB
    assert record.evaluation == {"size": 30 * MIB}
    assert record.evaluation_seconds > 0
    capped = measure(*workload("evaluated", mib=30), "memory_cap=20MiB")
    assert (capped.status, capped.phase) == ("oom", "evaluation")


@pytest.mark.parametrize("batching", ["batch_size=4", "token_budget=2100"])
def test_one_rare_long_example_decides_the_peak(measure, batching):
    overrides = (batching, "global_batch_size=8")
    usual, rare = (measure(*workload("sequences", rare=n), *overrides) for n in (0, 2000))
    assert rare.peak_bytes > usual.peak_bytes + 2000 * 64 * 4
    assert usual.per_step("tokens") == pytest.approx(7 * 8, rel=0.01)


def test_padding_is_not_throughput_and_truncation_is_counted(measure, tmp_path):
    examples = [{"input_ids": [5] * length} for length in (4, 8, 12, 99)]
    data = write_jsonl(tmp_path / "data.jsonl", examples)
    record = measure(*data, "seq_len=16", "batch_size=4")
    row = row_of(record)
    assert (row["tokens_per_step"], row["padding_share"]) == (40, 1 - 40 / 64)
    assert row["truncated_examples"] == 1
    assert "1 of 4" in record.warnings["truncated"]


@pytest.mark.slow
def test_varied_shapes_do_not_compile_while_timed(measure):
    record = measure(
        *workload("sequences"), "compile=true", "token_budget=40", "global_batch_size=8"
    )
    assert (record.status, record.compile_cache in ("cold", "warm")) == ("ok", True)
    assert "recompiled" not in record.warnings
    assert record.per_step("samples") == 8


@pytest.mark.parametrize(
    ("config", "extra", "tokens"),
    [
        ("model_type:gpt2,n_layer:1,n_embd:32,n_head:2,vocab_size:99", "seq_len=16", 128),
        (f"model_type:bert,{SMALL},vocab_size:99", "seq_len=16", 128),
        (f"model_type:roberta,{SMALL},vocab_size:99,max_position_embeddings:18", "seed=1", 128),
        ("model_type:t5,num_layers:1,d_model:32,d_ff:32,vocab_size:99", "seq_len=16", 256),
        (f"model_type:vit,{SMALL},image_size:32", "seed=1", None),
        (
            f"model_type:bert,{SMALL},vocab_size:99,architectures:[BertForSequenceClassification]",
            "seq_len=16",
            128,
        ),
    ],
    ids=["gpt2", "bert", "roberta", "t5", "vit", "classifier"],
)
def test_the_task_is_found_from_the_config(measure, config, extra, tokens):
    record = measure("model=hf", f"model.config={{{config}}}", extra, "peak_tflops=1")
    assert (record.status, record.per_step("tokens")) == ("ok", tokens), record.message
    assert record.last_loss < record.first_loss * 1.2
    assert record.facts.has_layers
    assert record.mfu > 0


def test_mfu_follows_the_flops_that_torch_counts(measure):
    # With every matrix frozen but the adapters there is no formula, so torch counts.
    by_formula = measure(*LLAMA, "peak_tflops=1", "attention=math")
    weights = 2 * (64 * (64 + 32 + 32 + 64) + 3 * 64 * 128) + 64 * 300
    flops = 6 * weights + 12 * 2 * 64 * 32
    assert by_formula.mfu == pytest.approx(flops * by_formula.rate / 1e12)
    counted = measure(*workload("linear"), "peak_tflops=1")
    assert counted.mfu == pytest.approx(2 * 2 * 64 * 10 * counted.rate / 1e12)


def test_seq2seq_reads_its_targets(measure, tmp_path):
    examples = [{"text": "x" * source, "answer": "y" * (30 - source)} for source in (5, 25)]
    data = write_jsonl(tmp_path / "pairs.jsonl", examples)
    t5 = "model.config={model_type:t5,num_layers:1,d_model:32,d_ff:32,vocab_size:300}"
    record = measure("model=hf", t5, *data, "data.label_field=answer", "batch_size=2")
    assert record.per_step("tokens") == 60, record.message


def test_lora_trains_only_its_adapters(measure):
    record = measure(*LLAMA, "model.lora.r=4", "fused_loss=true", "activation_checkpointing=true")
    assert record.status == "ok", record.message
    assert record.facts.trainable_parameters == 2 * 4 * (64 + 64 + 64 + 32)


def test_pretrained_weights_are_loaded_only_on_request(measure, tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64)
    model = transformers.GPT2LMHeadModel(config)
    model.lm_head.weight.data.zero_()  # every token is then equally likely
    model.half().save_pretrained(tmp_path / "model")
    named = ("model=hf", f"model.name={tmp_path}/model", "seq_len=8")
    loaded = measure(*named, "model.pretrained=true")
    assert loaded.first_loss == pytest.approx(4.158883, abs=1e-5)
    assert loaded.memory.weights_bytes == 4 * loaded.facts.parameters
    assert measure(*named).first_loss != pytest.approx(4.158883, abs=1e-5)


def test_remote_code_runs_only_on_request(measure, tmp_path):
    (tmp_path / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "evil", "auto_map": {"AutoConfig": "evil.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    record = measure("model=hf", f"model.name={tmp_path}")
    assert record.bad_input
    assert "model.trust_remote_code=true" in record.message
    assert not (tmp_path / "ran").exists()


OPTIMIZERS = {path.stem for path in ROOT.glob("conf/optimizer/*.yaml")}


@pytest.mark.parametrize(
    "setting",
    [
        *(f"optimizer={name}" for name in sorted(OPTIMIZERS - {"adamw-8bit"})),
        pytest.param("optimizer=adamw-8bit", marks=pytest.mark.slow),  # it compiles its update
        *(f"scheduler={path.stem}" for path in sorted(ROOT.glob("conf/scheduler/*.yaml"))),
        *(f"precision={name}" for name in ("auto", "bf16", "bf16-true", "fp16")),
        "optimizer._target_=torch.optim.RMSprop",
        "grad_clip=null",
    ],
)
def test_each_preset_lowers_the_loss(measure, setting):
    record = measure("seq_len=8", "batch_size=2", "model.layers=1", "measure.steps=12", setting)
    assert record.status == "ok", record.message
    assert record.last_loss < record.first_loss


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (("precision=tf32",), "no TF32"),
        (("precision=fp8",), "no float8"),
        (("compile=reduce-overhead",), "need a GPU"),
        (("attention=cudnn",), "needs a GPU"),
        (("allocator=expandable",), "needs a GPU"),
        ((*workload("linear"), "fused_loss=true"), "`head`"),
        ((*workload("linear"), "compile=blocks"), "`layers`"),
        ((*workload("linear"), "activation_checkpointing=true"), "`layers`"),
    ],
)
def test_what_cannot_apply_is_unsupported_and_says_why(measure, overrides, reason):
    record = measure(*overrides)
    assert record.status == "unsupported"
    assert reason in record.message


@pytest.mark.slow
def test_memory_savers_save_memory(measure):
    base = ("batch_size=16", "model.layers=4", "model.vocab_size=8192", "measure.steps=1")
    settings = ("seed=0", "fused_loss=true")
    plain, fused = (measure(*base, setting).peak_bytes for setting in settings)
    half, every = (
        measure(*base, "fused_loss=true", f"activation_checkpointing={share}").peak_bytes
        for share in (0.5, "true")
    )
    assert every < half < fused < plain / 2


def test_batch_norm_and_growth_are_warned_of(measure):
    of_a_busy_host = {"drift", "uneven"}
    assert measure(*workload("batch_norm")).warnings.keys() - of_a_busy_host == {"batch_norm"}
    assert "memory_growth" in measure(*workload("leaky")).warnings
    assert "memory_growth" in measure(*workload("leaky"), "measure.steps=1").warnings


def test_a_profile_has_kernels_and_a_trace(measure, tmp_path):
    record = measure("profile=true", "seq_len=16")
    assert "aten::mm" in [kernel.name for kernel in record.kernels]
    assert json.loads((tmp_path / "trials/0000-1.trace.json").read_text())["traceEvents"]


@pytest.mark.slow
def test_the_examples_run(measure):
    def example(name, *overrides):
        record = measure("model=custom", f"model.factory=examples/{name}.py:build", *overrides)
        assert record.status == "ok", record.message
        return record

    assert 0 <= example("vision", "data.workers=2").metrics["accuracy"] <= 1
    budget = ("token_budget=512", "global_batch_size=32", "fused_loss=true")
    row = row_of(example("k_pass", "model.args.passes=4", *SENTENCES, *budget))
    assert row["pass_tokens_per_second"] == 4 * row["tokens_per_second"]
    assert row["micro_batches_per_step"] > 2
    record = example("two_losses")
    parts = record.metrics["reconstruction"] + record.metrics["classification"]
    assert record.last_loss == pytest.approx(parts)
    assert record.evaluation.keys() == {"loss", "accuracy"}


def test_fixed_steps_end_at_the_same_loss_however_many_blocks_they_make(measure):
    fixed = (*workload("linear"), "measure.steps=3")
    many, one = (measure(*fixed, f"measure.block_seconds={each}") for each in (1e-9, 60))
    assert (len(many.blocks), len(one.blocks)) == (3, 1)
    assert many.last_loss == one.last_loss != many.first_loss


@pytest.mark.slow
def test_the_compile_cache_does_not_carry_one_attention_kernel_to_another(measure):
    def kernels(attention):
        small = ("model.layers=1", "seq_len=24", "compile=blocks", "profile=true")
        record = measure(*small, f"attention={attention}")
        return " ".join(kernel.name for kernel in record.kernels)

    assert "flash_attention" in kernels("flash")
    assert "flash_attention" not in kernels("math")


@pytest.mark.slow
def test_a_compile_that_no_cache_can_hold_is_cold(measure):
    small = ("model.layers=1", "seq_len=24", "compile=blocks")
    record = measure(*small, "+compile.options.fx_graph_cache=false")
    assert (record.compile_cache, record.compile_seconds) == ("cold", record.first_step_seconds)
    assert [measure(*small).compile_cache for _ in range(2)][1] == "warm"


@pytest.mark.slow
def test_a_run_knows_which_trials_must_compile_again(launcher, tmp_path):
    run = Coordinator(tmp_path, launcher, {}, Progress(quiet=True))
    trials = [trial_of(*workload(name), "compile=true") for name in ("linear", "uncached")]
    run.compile_ahead(trials)
    assert [run.must_compile_again(trial) for trial in trials] == [False, True]


def test_a_batch_function_that_ignores_its_size_is_warned_of(measure):
    assert "batch_size_ignored" in measure(*workload("fixed_batch")).warnings


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_attention_kernel_that_torch_chose_is_not_searched(measure, device):
    model = (*LLAMA, f"device={device}", "precision=bf16")
    facts = measure(*model).facts
    (chosen,) = facts.attention_kernels
    on_gpu = Situation(facts=facts, on_gpu=True, packs=False, distributed=False, sharded=False)
    assert {*ATTENTION.candidates(on_gpu)} == {"cudnn", "flash"} - {chosen}
    assert measure(*model, "attention=flash").facts.attention_kernels == ("flash",)
    assert measure(*model, "attention=math").facts.attention_kernels == ()
