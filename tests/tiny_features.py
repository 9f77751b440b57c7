"""A real DINOv2 and a real SigLIP, with small random weights."""

WORDS = "a red green blue disc ring moving left right up down cat dog bird fish runs".split()  # noqa: SIM905
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_features(folder):
    """Returns the overrides that select them."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import Dinov2Config, Dinov2Model, SiglipConfig, SiglipModel

    torch.manual_seed(0)
    config = Dinov2Config(**SIZES, image_size=28, patch_size=14, initializer_range=0.2)
    Dinov2Model(config).save_pretrained(folder / "dino")
    vocabulary = {word: number for number, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}
    text = {"vocab_size": len(vocabulary), "bos_token_id": None, "eos_token_id": 1}
    SiglipModel(
        SiglipConfig(
            text_config=SIZES | text | {"intermediate_size": 16},
            vision_config=SIZES | {"intermediate_size": 16, "image_size": 16, "patch_size": 8},
        )
    ).save_pretrained(folder / "siglip")
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "siglip" / "tokenizer.json"))
    return [
        f"plugins.scores.dino={folder / 'dino'}",
        f"plugins.scores.siglip={folder / 'siglip'}",
        "plugins.scores.dino_size=28",
        "plugins.scores.cache=cache",
    ]
