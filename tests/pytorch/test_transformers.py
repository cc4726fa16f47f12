"""Models of the `transformers` library, with no edit."""

import copy

import pytest
import torch
from export_support import run_main
from pytorch_support import assert_close, both_ways, training

import gradkiln as gk

transformers = pytest.importorskip("transformers")

WORDS = 50
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = {**SMALL, "vocab_size": WORDS, "max_position_embeddings": 64}
IMAGES = {"image_size": 16, "num_labels": 3}
BART = {"d_model": 16, "vocab_size": WORDS, "max_position_embeddings": 64} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}


def tokens(length=9, rows=3):
    return torch.randint(4, WORDS, (rows, length))


def causal(step, length=9):
    return {"input_ids": (own := tokens(length)), "labels": own}


def padded(step, length=9):
    """One batch has no padding, for which the library takes a shortcut."""
    lengths = torch.full((3,), length) if step == 3 else torch.tensor([length, length - 4, length - 1 - step % 3])
    return {"input_ids": tokens(length), "attention_mask": (torch.arange(length) < lengths[:, None]).long()}


def classified(step, length=9):
    return padded(step, length) | {"labels": torch.randint(2, (3,))}


def translated(step, length=9):
    return padded(step, length) | {"labels": tokens(length - 3)}


def pictures(step):
    return {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.randint(3, (3,))}


MODELS = {
    "GPT2LMHeadModel": (causal, {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": WORDS, "n_positions": 64}),
    "LlamaForCausalLM": (causal, {**TEXT, "num_key_value_heads": 1}),
    "BertForSequenceClassification": (classified, TEXT),
    "T5ForConditionalGeneration": (
        translated,
        {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": WORDS},
    ),
    "ViTForImageClassification": (pictures, {**SMALL, **IMAGES, "patch_size": 4}),
    "GPTNeoXForCausalLM": (causal, TEXT),
    "Qwen3ForCausalLM": (causal, {**TEXT, "num_key_value_heads": 2, "head_dim": 8}),
    "RobertaForMaskedLM": (lambda step, length=9: padded(step, length) | {"labels": tokens(length)}, TEXT),
    "DistilBertForSequenceClassification": (classified, {**TEXT, "hidden_dim": 32}),
    "BartForConditionalGeneration": (translated, BART),
    "ResNetForImageClassification": (
        pictures,
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 3},
    ),
    "ConvNextForImageClassification": (
        pictures,
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], **IMAGES},
    ),
    "SwinForImageClassification": (
        pictures,
        {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2, "patch_size": 4, **IMAGES},
    ),
}
IN_EVERY_RUN = 5


def model_named(name):
    """Without dropout, whose draws are ours."""
    kind = getattr(transformers, name)
    config = kind.config_class(**MODELS[name][1])
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    config.decoder_start_token_id = 0
    return kind(config)


def optimizer_for(parameters):
    """Some gradients are zero but for rounding, and with the default `eps` Adam would make a whole step of that."""
    return torch.optim.AdamW(parameters, eps=1e-5)


def loss_of(model, batch):
    return model(**batch).loss


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (at >= IN_EVERY_RUN)) for at, name in enumerate(MODELS)]
)
def test_five_steps_match(name):
    program = training(lambda: model_named(name), loss_of, lambda step: [MODELS[name][0](step)], optimizer_for)
    (step,) = both_ways(program, 3e-5, traces=4)
    assert 1 <= step.compile_count <= 2


@pytest.mark.parametrize(
    "name",
    [
        "GPT2LMHeadModel",
        *[
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("LlamaForCausalLM", "BertForSequenceClassification", "T5ForConditionalGeneration")
        ],
    ],
)
def test_lengths_share_compilations(name):
    program = training(
        lambda: model_named(name), loss_of, lambda step: [MODELS[name][0](0, 24 - step)], optimizer_for, 12
    )
    (step,) = both_ways(program, 3e-5, traces=5)
    assert step.compile_count <= 3


def test_a_compiled_model_gives_the_librarys_own_objects():
    model = model_named("GPT2LMHeadModel").eval()
    compiled = gk.jit(model)
    with torch.no_grad():
        for _ in range(3):
            found, expected = compiled(own := tokens()), model(own)
    assert type(found) is type(expected) and list(found) == list(expected)
    assert_close(found.logits, expected.logits)
    assert_close(found.past_key_values.layers[1].keys, expected.past_key_values.layers[1].keys)
    assert compiled.trace_count <= 2 and compiled.compile_count == 1


@pytest.mark.slow
def test_a_pretrained_encoder_predicts_is_fine_tuned_and_is_exported(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    without_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        original = transformers.AutoModel.from_pretrained(name, **without_dropout)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    texts = ["A cat sits on the mat.", "The kitten is resting on a rug today.", "Shares fell."]

    def encoded(shift):
        return tokenizer(texts[shift:] + texts[:shift], padding=True, return_tensors="pt")

    def embed(model, batch):
        mask = batch["attention_mask"][..., None]
        return torch.nn.functional.normalize((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))

    def predictions(stage):
        model = stage(original)
        with torch.no_grad():
            return [embed(model, encoded(shift)) for shift in (0, 1, 2, 0)]

    def similarity(model, batch):
        first, second, third = embed(model, batch)
        return first @ third - first @ second

    assert both_ways(predictions, traces=3)[0].compile_count == 1
    tuning = training(
        lambda: copy.deepcopy(original).train(),
        similarity,
        lambda step: [encoded(step % 3)],
        lambda own: torch.optim.AdamW(own, 2e-5, eps=1e-6),
    )
    assert both_ways(tuning, traces=3)[0].compile_count == 1

    batch, sizes = encoded(0), {0: "rows", 1: "length"}
    gk.export_c(
        lambda tokens, mask: embed(original, {"input_ids": tokens, "attention_mask": mask}),
        batch["input_ids"],
        batch["attention_mask"],
        path=tmp_path,
        weights="file",
        dynamic_axes={"tokens": sizes, "mask": sizes},
        max_sizes={"rows": 4, "length": 32},
    )
    other = tokenizer(["Rain is expected tomorrow in the north.", "Hello"], padding=True, return_tensors="pt")
    arrays = "".join(
        f"int64_t {key}[] = {{{str(other[key].flatten().tolist())[1:-1]}}};" for key in ("input_ids", "attention_mask")
    )
    body = f"""{arrays}
        float result[2 * 384]; void *weights = malloc(MODEL_WEIGHTS_BYTES), *workspace = malloc(MODEL_WORKSPACE_BYTES);
        assert(fread(weights, MODEL_WEIGHTS_BYTES, 1, fopen("model.weights", "rb")) == 1);
        assert(model_run(weights, workspace, 2, {other["input_ids"].shape[1]}, input_ids, attention_mask, result) == 0);
        for (int at = 0; at < 2 * 384; at++) printf("%.8f ", (double)result[at]);"""
    found = [*map(float, run_main(tmp_path, body, "model", flags=["-O1"]).split())]
    assert_close(torch.tensor(found).view(2, 384), embed(original, other).detach())
