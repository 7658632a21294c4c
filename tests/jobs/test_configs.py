import json
import sys

import huggingface_hub
import pytest
from huggingface_hub import errors

from spmd import SpmdError
from spmd.jobs.configs import read_architecture

LLAMA_8B = {"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """A hub that answers with `answer`, a path or an error, and notes what it is asked."""

    def download(name, file):
        download.asked.append((name, file))
        if isinstance(download.answer, Exception):
            raise download.answer
        return download.answer

    download.asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return download


@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        ({"model_type": "gpt2"}, 124_439_808),
        (LLAMA_8B, 8_030_261_248),
        ({"model_type": "mixtral"}, 46_702_792_704),
        ({"model_type": "deepseek_v3", "quantization_config": {"quant_method": "fp8"}}, 671_026_404_352),
    ],
)
def test_well_known_models_have_their_published_sizes(config, parameters):
    assert read_architecture(config).parameters == parameters


def test_a_token_meets_only_its_own_experts():
    assert round(read_architecture({"model_type": "mixtral"}).active_parameters / 1e9, 1) == 12.9


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_its_folder_and_a_hub_name_read_as_the_dict(tmp_path, hub, encoding):
    hub.answer = path = tmp_path / "config.json"
    path.write_text(
        json.dumps(LLAMA_8B | {"vocab_size": 128256.0}, indent=1) + "\n\n", encoding, newline="\r\n"
    )
    models = {read_architecture(model) for model in (LLAMA_8B, path, str(path), tmp_path, "some/llama-3.1")}
    assert len(models) == 1
    assert hub.asked == [("some/llama-3.1", "config.json")]


@pytest.mark.parametrize("path", ["confg.json", "./llama", "/no/llama", "~/no-llama", "a/b/c", "my llama"])
def test_a_mistyped_path_is_not_looked_up(tmp_path, monkeypatch, hub, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SpmdError, match="there is no file or folder") as refusal:
        read_architecture(path)
    assert "hub" not in str(refusal.value) and not hub.asked


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (errors.GatedRepoError, "gated"),
        (errors.RepositoryNotFoundError, "unknown, or private"),
        (errors.LocalEntryNotFoundError, "did not answer"),
        (errors.EntryNotFoundError, "no config.json"),
        (TimeoutError, "could not be fetched"),
    ],
)
def test_a_name_that_fails_may_be_a_mistyped_folder(tmp_path, monkeypatch, hub, error, cause):
    (tmp_path / "models/llama").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    hub.answer = error.__new__(error)  # their constructors differ between versions
    with pytest.raises(SpmdError, match=f"^there is no file or folder .* Did you mean models/llama.*{cause}"):
        read_architecture("models/lama")


def test_a_hub_name_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(SpmdError, match=r"spmd-sim\[hub\]"):
        read_architecture("some/llama")


def test_a_multimodal_model_is_its_text_model():
    text = {"hidden_size": 2560, "num_hidden_layers": 34}
    gemma = read_architecture({"model_type": "gemma3", "text_config": text, "vision_config": {}})
    assert gemma == read_architecture({"model_type": "gemma3_text", **text})
    assert read_architecture({"model_type": "llava", "text_config": LLAMA_8B}) == read_architecture(LLAMA_8B)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "falcon"}, "'falcon' is not modelled"),
        ({"model_type": None}, "no model_type"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"model_type": "llama4", "text_config": {"model_type": "llama4_text"}}, "'llama4'.*'llama4_text'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "deepseek_v3", "moe_layer_freq": 2}, "moe_layer_freq"),
        ({"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"hidden_act": "prelu"}, "hidden_act 'prelu'"),
        ({"hidden_size": None}, "hidden_size must be a whole number .* not null"),
        ({"hidden_size": 40.5}, "hidden_size"),
        ({"hidden_size": 16}, "hidden_size of 16 .* num_attention_heads"),
        ({"vocab_size": True}, "vocab_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers .* to 10,000"),
        ({"num_key_value_heads": 5}, "32 is not a multiple of its num_key_value_heads of 5"),
        ({"head_dim": 7}, "rotates 7"),
        ({"mlp_bias": "false"}, "mlp_bias must be true or false"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"rope_scaling": 8}, "rope_scaling"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "1 layer_types for 32"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(changes, named):
    with pytest.raises(SpmdError, match=named):
        read_architecture(LLAMA_8B | changes)


@pytest.mark.parametrize("model", [None, 7, "", ["llama"]])
def test_a_model_of_another_kind_is_refused(model):
    with pytest.raises(SpmdError, match="model must be a config"):
        read_architecture(model)


@pytest.mark.parametrize(
    ("typed", "meant"), [("hiden_size", "hidden_size"), ("num_layers", "num_hidden_layers")]
)
def test_a_misspelt_size_does_not_become_the_default(typed, meant):
    with pytest.raises(SpmdError, match=f"'{typed}'.*give {meant}"):
        read_architecture({"model_type": "llama", typed: 64})
    plain = {"model_type": "llama", meant: 64}
    assert read_architecture(plain | {typed: 128}) == read_architecture(plain)
