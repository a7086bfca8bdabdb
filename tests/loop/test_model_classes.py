"""The class that a Hugging Face config names is built whole and given its own input, or refused."""

import json

import pytest

from tests.command_line import QUICK, write_jsonl
from tests.speed.test_maths import assert_same, gradients

WHISPER = {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}
WHISPER |= {"d_model": 16, "vocab_size": 99, "max_source_positions": 20, "max_target_positions": 9}
WHISPER |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
SMALL = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16}


def hf(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return "model=hf", f"model.name={folder}"


def test_whisper_is_built_with_its_encoder_and_all_of_it_trains(build, tmp_path):
    training = build(*hf(tmp_path, WHISPER))
    model, batch = training.caller.model, next(training.feed.steps()).batch.data
    assert type(model).__name__ == "WhisperForConditionalGeneration"
    assert training.facts.is_encoder_decoder
    assert (batch["input_features"].shape, batch["labels"].shape) == ((8, 80, 40), (8, 9))
    training.built.workload.loss(model, batch).backward()
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)


def test_token_classification_counts_only_tagged_tokens(measure, tmp_path):
    config = SMALL | {"model_type": "bert", "architectures": ["BertForTokenClassification"]}
    tagged = [{"input_ids": [5, 6, 7, 8], "labels": [-100, 0, 1, -100]}] * 8
    record = measure(*hf(tmp_path, config), *write_jsonl(tmp_path / "tags.jsonl", tagged))
    assert (record.per_step("tokens"), record.per_step("trained_tokens")) == (32, 16), (
        record.message
    )


def test_tagged_words_must_be_tokenized_first(command, tmp_path):
    config = SMALL | {"model_type": "bert", "architectures": ["BertForTokenClassification"]}
    words = write_jsonl(tmp_path / "tags.jsonl", [{"tokens": ["a", "b"], "ner_tags": [0, 1]}] * 8)
    output = command(*hf(tmp_path, config), *words, f"out={tmp_path}/run", status=2)
    assert "tokenize the words first" in output


def test_a_vision_tower_without_images_is_warned_of(measure, tmp_path):
    text = SMALL | {"model_type": "llama", "vocab_size": 99}
    vision = SMALL | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    config = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"]}
    config |= {"text_config": text, "vision_config": vision, "image_token_index": 200}
    record = measure(*hf(tmp_path, config), "seq_len=8")
    assert "vision part does no work" in record.warnings.get("idle_part", record.message)
    assert not record.facts.is_encoder_decoder


@pytest.mark.parametrize("task", ["auto", "seq2seq-lm"])
def test_a_decoder_with_an_audio_tower_counts_each_token_once(measure, tmp_path, task):
    audio = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2}
    config = {"model_type": "qwen2_audio", "architectures": ["Qwen2AudioForConditionalGeneration"]}
    text = SMALL | {"model_type": "qwen2", "vocab_size": 99, "num_key_value_heads": 2}
    config |= {"text_config": text, "audio_config": audio, "audio_token_index": 200}
    record = measure(*hf(tmp_path, config), "seq_len=8", f"model.task={task}")
    assert record.per_step("tokens") == 8 * 8, record.message
    assert "audio part does no work" in record.warnings["idle_part"]


@pytest.mark.parametrize(
    ("processor", "given", "sides"),
    [
        ({"size": {"shortest_edge": 48}}, (), (48, 48)),
        ({"size": 48, "crop_size": {"height": 40, "width": 32}}, (), (40, 32)),
        ({"size": 48, "crop_size": 40, "do_center_crop": False}, (), (48, 48)),
        ({"size": 48}, ("model.config.image_size=16",), (16, 16)),
        ({}, (), (224, 224)),
    ],
)
def test_images_have_the_size_of_the_models_processor(build, tmp_path, processor, given, sides):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    config = {"model_type": "resnet", "depths": [1], "hidden_sizes": [8], "embedding_size": 8}
    batch = next(build(*hf(tmp_path, config), *given).feed.steps()).batch.data
    assert batch["pixel_values"].shape[2:] == sides


def test_a_vision_transformer_keeps_the_size_of_its_positions(measure, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"size": 224}')
    record = measure(*hf(tmp_path, SMALL | {"model_type": "vit", "image_size": 32}))
    assert record.ok, record.message


def test_a_class_without_a_loss_points_to_tuning_the_script(measure, tmp_path):
    config = {"model_type": "deit", "architectures": ["DeiTForImageClassificationWithTeacher"]}
    record = measure(*hf(tmp_path, config | SMALL | {"image_size": 16}))
    assert record.bad_input
    assert "computes no loss; tune your own training script" in record.message


def test_a_transcript_must_fit_the_frames_of_its_audio(command, tmp_path):
    config = SMALL | {"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"]}
    output = command(*hf(tmp_path, config), "seq_len=512", f"out={tmp_path}/run", status=2)
    assert "seq_len=512 is beyond the model's context; use at most 249." in output


def test_a_model_that_cannot_be_built_whole_is_refused(command, tmp_path):
    config = SMALL | {"model_type": "bert", "architectures": ["BertForQuestionAnswering"]}
    output = command(*QUICK, *hf(tmp_path, config), f"out={tmp_path}/run", status=2)
    assert "tune your own training script" in output


def test_channels_last_gives_whispers_layers_contiguous_input_and_keeps_its_maths(build, tmp_path):
    plain, changed = (build(*hf(tmp_path, WHISPER), f"channels_last={v}") for v in (False, True))
    is_contiguous = []
    for each in (plain, changed):
        layer = each.caller.model.model.encoder.layers[0]
        layer.register_forward_pre_hook(lambda _, x: is_contiguous.append(x[0].is_contiguous()))
    assert_same(gradients(changed), gradients(plain))
    assert (is_contiguous[0], is_contiguous[-1]) == (True, False)
