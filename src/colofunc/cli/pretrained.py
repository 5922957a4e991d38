"""Hugging Face's language models, for the trainer. No rank holds more of the weights than its share."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import colofunc as cf
from colofunc.cli.model import Description, Model
from colofunc.cli.options import flag, suggestion
from colofunc.cli.settings import OUR_MODELS, Settings

# Megatron's tensor parallelism, by the usual names of the layers that widen and of those that narrow.
_WIDEN = re.compile(
    r"\.([qkv]_(proj|lin)|(gate|up)_proj|query(_key_value)?|key|value|intermediate\.dense|dense_h_to_4h|fc1|lin1|c_fc)$"
)
_NARROW = re.compile(r"\.((o|out|down|c)_proj|out_lin|(output|attention)\.dense|dense_4h_to_h|fc2|lin2)$")


def load_config(name: str, remedy: str) -> dict[str, Any]:
    try:
        import transformers

        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).to_dict()
    except ImportError:
        raise cf.Error(f"--model {name} needs transformers: pip install 'colofunc[huggingface]'. {remedy}") from None
    except Exception as error:
        cause = re.sub(r":\s+", ": ", str(error).strip()).partition("\n")[0].rstrip(".")  # a colon's sequel is kept
        raise cf.Error(f"--model: cannot load {name}: {cause}. {remedy}") from error


def config_of(settings: Settings) -> dict[str, Any]:
    """The model's config, with the user's changes."""
    name = settings.model
    if name == "vit":
        raise cf.Error("--model: vit takes images, and this command trains on text. Copy its loop, cli/train.py.")
    if sized := [size for size in ("layers", "heads", "width") if getattr(settings, size)]:
        raise cf.Error(f"{flag(sized[0])} is for {', '.join(OUR_MODELS)}. The weights of {name} have their own sizes.")
    remedy = f"{suggestion(name, OUR_MODELS)}Give {', '.join(OUR_MODELS)}, or a Hugging Face name or folder."
    config = load_config(name, remedy)
    if settings.dropout is not None:
        rates = [
            key for key, value in config.items() if re.search("dropout|pdrop", key) and type(value) in (int, float)
        ]
        config |= dict.fromkeys(rates, settings.dropout)
    for key in settings.model_config.keys() - config.keys():
        raise cf.Error(f"--model-config: {name} has no {key!r}. {suggestion(key, config)}See its config.json.")
    return config | settings.model_config | {"dtype": "float32"}


def classes_of(config: dict[str, Any]) -> tuple[Any, Any, bool]:
    """The config as an object, the class of its language model, and whether that is a masked one."""
    import transformers

    try:
        made = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))
    except Exception as error:
        raise cf.Error(f"--model-config: transformers refuses the config: {' '.join(str(error).split())}") from error
    masked = type(made) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(made, "is_decoder", False)
    classes = transformers.MODEL_FOR_MASKED_LM_MAPPING if masked else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(made) not in classes or made.is_encoder_decoder:
        raise cf.Error(f"--model: {config['model_type']} is neither a causal nor a masked language model.")
    return made, classes[type(made)], masked


def longest_row(made: Any, default: int) -> int:
    return getattr(made.get_text_config(), "max_position_embeddings", default) - 2 * ("roberta" in made.model_type)


def describe(settings: Settings, config: dict[str, Any]) -> Description:
    made, _, masked = classes_of(config)
    text = made.get_text_config()
    if settings.length > (longest := longest_row(made, settings.length)) > 0:
        raise cf.Error(f"--length {settings.length} is more than the {longest} positions of {settings.model}.")
    most = {"tp": (getattr(text, "num_attention_heads", 1), "heads"), "pp": (text.num_hidden_layers, "layers")}
    return Description(config, text.vocab_size, masked, most | {"ep": (0, "experts of our llama")})


def build(settings: Settings, config: dict[str, Any], mesh: cf.Mesh, resumed: bool) -> Model:
    made, kind, _ = classes_of(config)
    with torch.device("meta"):
        module = kind(made)
    if settings.remat == "everything":
        if not module.supports_gradient_checkpointing:
            raise cf.Error(f"--remat everything: {kind.__name__} does not mark its blocks. Use --remat-budget.")
        (getattr(module, "activation_checkpointing_enable", None) or module.gradient_checkpointing_enable)()
    (shapes, train), (_, infer) = (cf.from_module(module, training=mode) for mode in (True, False))

    def loss(params: Any, batch: dict[str, Tensor], training: bool = True) -> Tensor:
        result = (train if training else infer)(params, input_ids=batch["tokens"])
        entropy = F.cross_entropy(result.logits.flatten(0, 1), batch["targets"].flatten())
        balance = result.get("aux_loss") if training else None
        return entropy if balance is None else entropy + made.router_aux_loss_coef * balance

    def blank() -> dict[str, Tensor]:  # the checkpoint has the weights, and the model's own may have gone
        return {name: torch.zeros(x.shape, dtype=x.dtype) for name, x in shapes.items()}

    layouts = _layouts(module, shapes) if "tp" in mesh.shape else {}
    params = blank if resumed else weights(settings.model, shapes)
    return Model(params, loss, lambda params, tokens: infer(params, input_ids=tokens).logits, layouts)


def weights(name: str, shapes: dict[str, Tensor]) -> dict[str, Tensor]:
    params = cf.checkpoint.load(name, like=shapes, lazy=True, partial=True)  # the files may hold other heads too
    if missing := [key for key, x in params.items() if x.is_meta]:
        raise cf.Error(f"--model: {name} lacks {len(missing)} weights of its language model, such as {missing[0]}.")
    return params


def _layouts(module: Any, params: dict[str, Tensor]) -> dict[str, cf.P]:
    found: dict[str, cf.P] = {}
    for name, part in module.named_modules():
        transposed = type(part).__name__ == "Conv1D"  # GPT-2's, which is [inputs, outputs]
        fused = transposed and name.endswith(".c_attn")
        axis = cf.parts(3, "tp") if fused else "tp"
        if fused or _WIDEN.search(name) or part in (module.get_input_embeddings(), module.get_output_embeddings()):
            found |= {f"{name}.weight": cf.P(None, axis) if transposed else cf.P(axis), f"{name}.bias": cf.P(axis)}
        elif _NARROW.search(name):
            found[f"{name}.weight"] = cf.P("tp") if transposed else cf.P(None, "tp")
    return {name: spec for name, spec in found.items() if name in params}
