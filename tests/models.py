import json

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}assistant:"
)


def write_tiny_model(folder, width=64):
    """A one-layer Llama with random weights and one token per byte: it compiles in seconds."""
    import numpy
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps(
            {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "eos_token": "<end>",
                "chat_template": CHAT_TEMPLATE,
            }
        )
    )
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 257,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": 256,
    }
    (folder / "config.json").write_text(json.dumps(config))

    layer = "model.layers.0"
    shapes = {
        **{f"{layer}.self_attn.{name}_proj": (width, width) for name in "qkvo"},
        **{f"{layer}.mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")},
        **dict.fromkeys(
            (f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm", "model.norm"), width
        ),
        **dict.fromkeys(("model.embed_tokens", "lm_head"), (257, width)),
    }
    random = numpy.random.RandomState(0)
    weights = {f"{name}.weight": random.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}
    weights["lm_head.weight"][256] = 0  # Greedy text never ends by itself.
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
