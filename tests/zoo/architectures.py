"""Other people's models, tiny and with random weights, each with a padded batch and a tensor-parallel layout."""

from collections.abc import Callable
from dataclasses import dataclass, field

import peft
import torch
import torch.nn.functional as F
import transformers as hf

import colofunc as cf
from colofunc import P

ROWS, LENGTH, VOCABULARY = 4, 7, 37


def text(dtype):
    tokens = torch.randint(3, VOCABULARY, (ROWS, LENGTH))
    mask = torch.arange(LENGTH) < torch.tensor([LENGTH, 2, 5, 6])[:, None]
    return {
        "input_ids": tokens.masked_fill(~mask, 1),
        "attention_mask": mask.long(),
        "labels": tokens.masked_fill(~mask, -100),
    }


def images(dtype):
    return {"pixel_values": torch.randn(ROWS, 3, 16, 16, dtype=dtype), "labels": torch.randint(3, (ROWS,))}


def speech(dtype):
    return {"input_features": torch.randn(ROWS, 6, 10, dtype=dtype), "labels": text(dtype)["labels"]}


@dataclass(frozen=True)
class Architecture:
    build: Callable  # from the dropout rate
    columns: str = ""  # the linear layers whose outputs are split,
    rows: str = ""  # and those whose inputs are
    batch: Callable = text
    others: dict = field(default_factory=dict)

    def make(self, dropout=0.0, dtype=torch.float64):
        torch.manual_seed(0)
        module = self.build(dropout).to(dtype).train()
        with torch.no_grad():  # biases and LoRA's second factor start at zero, which hides faults
            for parameter in module.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
        return module, self.batch(dtype)

    @property
    def layout(self):
        split = {f"*{name}.[wb]*": P("tp") for name in self.columns.split()}
        return split | {f"*{name}.weight": P(None, "tp") for name in self.rows.split()} | self.others


def from_config(model, **options):
    """An option given as `...` is a dropout rate."""

    def build(dropout):
        kind = getattr(hf, model)
        return kind(kind.config_class(**{name: dropout if x is ... else x for name, x in options.items()}))

    return build


WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = SIZES | {"intermediate_size": 24, "hidden_dropout_prob": ..., "attention_probs_dropout_prob": ...}
DECODER = WORDS | SIZES | {"intermediate_size": 24, "attention_dropout": ...}
GROUPED = DECODER | {"num_key_value_heads": 2, "head_dim": 4}
GPT2_DROPOUT = {"resid_pdrop": ..., "embd_pdrop": ..., "attn_pdrop": ...}
EXPERTS = {"num_local_experts": 3, "experts_implementation": "eager"}
SEQ2SEQ = WORDS | {"d_model": 16, "decoder_start_token_id": 0, "dropout": ..., "attention_dropout": ...}
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 24}


def like_llama(model, **options):
    return Architecture(from_config(model, **GROUPED, **options), "[qkv]_proj gate_proj up_proj", "o_proj down_proj")


def like_bert(model, projections="query key value", **options):
    build = from_config(model, **WORDS, **ENCODER, max_position_embeddings=16, **options)
    return Architecture(build, f"{projections} intermediate.dense", "output.dense")


def lora(dropout):
    config = peft.LoraConfig(r=2, lora_dropout=dropout, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(from_config("LlamaForCausalLM", **GROUPED)(dropout), config)


class Translator(torch.nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, 16, padding_idx=1)
        self.core = torch.nn.Transformer(16, 4, 1, 1, 24, dropout, batch_first=True)

    def forward(self, input_ids, attention_mask, labels):
        x, padding = self.embed(input_ids), attention_mask == 0
        causal = self.core.generate_square_subsequent_mask(LENGTH, dtype=x.dtype)
        x = self.core(x, x.roll(1, 1), tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding)
        return {"loss": F.cross_entropy((x @ self.embed.weight.T).mT, labels)}


class Recurrent(torch.nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, 6)
        self.lstm = torch.nn.LSTM(6, 6, 2, dropout=dropout, batch_first=True)
        self.gru = torch.nn.GRU(6, 4, batch_first=True, bidirectional=True)
        self.head = torch.nn.Linear(8, VOCABULARY)

    def forward(self, input_ids, attention_mask, labels):
        x = self.gru(self.lstm(self.embed(input_ids[:, :3]))[0])[0]
        return {"loss": F.cross_entropy(self.head(x).flatten(0, 1), labels[:, :3].flatten())}


ARCHITECTURES = {
    "gpt2": Architecture(
        from_config("GPT2LMHeadModel", **WORDS, **SIZES, n_positions=8, **GPT2_DROPOUT),
        others={  # its weights are stored transposed
            "*.c_attn.weight": P(None, cf.parts(3, "tp")),
            "*.c_attn.bias": P(cf.parts(3, "tp")),
            "*.c_fc.weight": P(None, "tp"),
            "*.c_fc.bias": P("tp"),
            "*.c_proj.weight": P("tp"),
        },
    ),
    "llama": like_llama("LlamaForCausalLM"),
    "opt": Architecture(
        from_config("OPTForCausalLM", **WORDS, **SIZES, ffn_dim=24, max_position_embeddings=8, dropout=...),
        "[qkv]_proj fc1",
        "out_proj fc2",
    ),
    "bert": like_bert("BertForMaskedLM"),
    "roberta": like_bert("RobertaForMaskedLM"),
    "deberta": like_bert(
        "DebertaV2ForMaskedLM",
        "query_proj key_proj value_proj",
        relative_attention=True,
        position_buckets=4,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
    ),
    "t5": Architecture(
        from_config(
            "T5ForConditionalGeneration",
            **WORDS,
            **{"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_decoder_layers": 1, "num_heads": 4},
            decoder_start_token_id=0,
            dropout_rate=...,
        ),
        ".[qkv] .wi",
        ".o .wo",
    ),
    "vit": Architecture(
        from_config("ViTForImageClassification", **ENCODER, image_size=16, patch_size=8, num_labels=3),
        "[qkv]_proj fc1",
        "o_proj fc2",
        images,
    ),
    "resnet": Architecture(
        from_config(
            "ResNetForImageClassification",
            **{"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic", "num_labels": 3},
        ),
        "layer.0.convolution",
        "layer.1.convolution",
        images,
    ),
    "transformer": Architecture(
        Translator, "linear1", "linear2 out_proj", others={"*.in_proj_*": P(cf.parts(3, "tp"))}
    ),
    "lora": Architecture(lora, "[qv]_proj.base_layer lora_B.default k_proj gate_proj up_proj", "o_proj down_proj"),
    "mistral": like_llama("MistralForCausalLM", sliding_window=3),
    "qwen3": like_llama("Qwen3ForCausalLM"),
    "gemma2": like_llama("Gemma2ForCausalLM", sliding_window=6),
    "mixtral": Architecture(
        from_config(
            "MixtralForCausalLM",
            **GROUPED,
            num_local_experts=3,
            experts_implementation="eager",
            output_router_logits=True,
        ),
        "[qkv]_proj",
        "o_proj",
        others={"*.experts.*": P("tp")},
    ),
    "neox": Architecture(
        from_config("GPTNeoXForCausalLM", **DECODER), "query_key_value dense_h_to_4h", "attention.dense dense_4h_to_h"
    ),
    "bart": Architecture(
        from_config("BartForConditionalGeneration", **SEQ2SEQ, max_position_embeddings=8),
        "[qkv]_proj fc1",
        "out_proj fc2",
    ),
    "whisper": Architecture(
        from_config(
            "WhisperForConditionalGeneration", **SEQ2SEQ, num_mel_bins=6, max_source_positions=5, max_target_positions=8
        ),
        "[qkv]_proj fc1",
        "out_proj fc2",
        speech,
    ),
    "convnext": Architecture(
        from_config(
            "ConvNextForImageClassification",
            **{"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1], "num_labels": 3, "drop_path_rate": ...},
        ),
        "pwconv1",
        "pwconv2",
        images,
    ),
    "swin": Architecture(
        from_config(
            "SwinForImageClassification",
            **{"image_size": 16, "patch_size": 2, "embed_dim": 4, "depths": [2, 1], "num_heads": [2, 2]},
            **{"window_size": 4, "num_labels": 3, "drop_path_rate": ...},
        ),
        "[qkv]_proj fc1",
        "o_proj fc2",
        images,
    ),
    "lstm": Architecture(Recurrent, "head", ""),
}
