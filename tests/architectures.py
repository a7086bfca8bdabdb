"""Tiny models of many architectures, and what each speed setting does to their first steps."""

import io
import json
import tempfile
from pathlib import Path

import torch
import transformers

from sweep.config.request import Request
from sweep.loop.assembly import assemble
from sweep.loop.runner import Runner
from sweep.search.checking.same_maths import differences
from sweep.trial.channel import Channel
from sweep.trial.failures import describe
from sweep.trial.order import WorkOrder
from sweep.trial.sketch import prepare, sketches

_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_LATENT |= {
    "v_head_dim": 16,
    "num_key_value_heads": 4,
    "head_dim": None,
    "first_k_dense_replace": 1,
}
# With few index heads, many scores are exactly 0, and which of them are chosen is arbitrary.
_SPARSE = _LATENT | {"index_topk": 4, "index_n_heads": 32, "index_head_dim": 16}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
_LINEAR |= {"linear_value_head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
DECODERS = {
    **{name: {} for name in ("llama", "qwen2", "qwen3", "phi3", "olmo2", "gpt2", "gpt_neox")},
    **{name: {} for name in ("opt", "bloom", "granite", "cohere", "doge")},
    **{name: {"sliding_window": 6} for name in ("mistral", "gemma2", "gemma3_text")},
}
EXPERTS = {
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 1.0},
    "qwen3_moe": {},
    "olmoe": {},
    "gpt_oss": {"sliding_window": 6},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE,
}
HYBRIDS = {
    "mamba": {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "qwen3_5_text": _LINEAR,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
ENCODERS = {"bert": {}, "roberta": {}, "distilbert": {}, "modernbert": {}}
ENCODER_DECODERS = {"t5": {}, "bart": {}, "pegasus": {}}
ARCHITECTURES = DECODERS | EXPERTS | HYBRIDS | ENCODERS | ENCODER_DECODERS
# Each is given to the configs that have its key.
_SIZES = {
    0: "pad_token_id decoder_start_token_id",
    1: "bos_token_id n_group topk_group cls_token_id",
    2: "eos_token_id sep_token_id num_hidden_layers n_layer n_layers num_layers encoder_layers "
    "decoder_layers num_decoder_layers num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts",
    16: "head_dim d_kv",
    64: "hidden_size n_embd d_model dim word_embed_proj_dim intermediate_size d_ff ffn_dim "
    "hidden_dim moe_intermediate_size encoder_ffn_dim decoder_ffn_dim",
    131: "vocab_size",
}
_LENGTHS = (23, 2, 9, 17, 5, 12, 3)  # the third has no target, and is dropped
_PLAIN = {}  # each model's steps without any setting

EAGER = (
    "fused_loss=true",
    "activation_checkpointing=true",
    "activation_checkpointing=0.5",
    "attention=math",
    "attention=flash",
    "batch_size=1",
    "data.pad_multiple=32",
    "data.batching=pack",
    "padding=none",
    "padding=sorted",
)
COMPILED = ("compile=blocks activation_checkpointing=0.5",)
ON_A_GPU = ("attention=cudnn", "attention=efficient", "cuda_graph=true")


def config_of(name):
    own = transformers.CONFIG_MAPPING[name]().to_dict()
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split() if key in own}
    return {k: v for k, v in (sizes | ARCHITECTURES[name]).items() if v is not None}


def write_config(name, folder):
    (folder / "config.json").write_text(json.dumps({"model_type": name, **config_of(name)}))
    return ["model=hf", f"model.name={folder}", "seq_len=80"]


def write_examples(name, folder):
    generator, lines = torch.Generator().manual_seed(0), []
    for number, length in enumerate(_LENGTHS):
        ids = torch.randint(3, 131, (length,), generator=generator).tolist()
        labels = [-100] * length if number == 2 else ids
        if name in ENCODER_DECODERS:
            labels = ids[::2]
        lines.append(json.dumps({"input_ids": ids, "labels": labels}))
    (folder / "examples.jsonl").write_text("\n".join(lines))
    return ["data=file", f"data.path={folder}/examples.jsonl"]


def _steps(overrides, device):
    """The second step, without an update before it. A replayed step is recorded only then."""
    request = Request([*overrides, f"device={device}", "optimizer.lr=0"])
    config = request.trial(request.first).config
    order = WorkOrder(kind="gradients", configs=(config,), device=device.replace("cuda", "cuda:0"))
    assembly = assemble(order, Channel(io.StringIO()))
    model, runner, found = assembly.caller.model, Runner(assembly), {}
    prepare(model, order, assembly.place.device, [], assembly.target.undo)

    def mark(phase):
        if phase == "optimizer":
            found.update(sketches(model))

    runner.first_step(assembly.feed.steps())
    runner.block(assembly.feed.steps(), 1, mark)
    assembly.target.undo.close()
    return found | {"loss": [runner.values["loss"]]}


def reset_torch():
    """Undo what the settings change for the whole process."""
    torch._dynamo.reset()
    torch._functorch.config.activation_memory_budget = 1.0
    for kernel in ("cudnn", "flash", "mem_efficient", "math"):
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(True)


def compare(name, setting, device="cpu", precision="fp32"):
    """The largest relative difference in loss, gradients or buffers, or else `unsupported`."""
    if setting == "batch_size=1" and ARCHITECTURES[name].get("output_router_logits"):
        return "warned"  # a router's loss depends on the split
    with tempfile.TemporaryDirectory() as scratch:
        base = [*write_config(name, Path(scratch)), f"precision={precision}"]
        batch = ["batch_size=3", "global_batch_size=6"]
        changed = [word for word in batch if not setting.startswith(word[:10])] + setting.split()
        if setting == "data.batching=pack":  # one row holds all six
            changed = ["batch_size=1", setting]
        if setting != "cuda_graph=true":  # which needs batches of one shape
            base += write_examples(name, Path(scratch))
        try:
            key = name, device, precision, len(base)
            expected = _PLAIN[key] = _PLAIN.get(key) or _steps([*base, *batch], device)
            try:
                return max(differences(_steps([*base, *changed], device), expected).values())
            except Exception as error:
                outcome = describe(error, "")
                if outcome["status"] == "unsupported" or outcome.get("bad_input"):
                    return "unsupported"
                raise
        finally:
            reset_torch()
