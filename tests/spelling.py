"""A text encoder that needs no download."""

import string

from transformers import BertConfig, BertModel, BertTokenizer


def write_encoder(folder, width=16):
    """A tiny BERT that spells English, and reads no other script."""
    letters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    BertTokenizer({token: n for n, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"hidden_size": width, "intermediate_size": width, "vocab_size": len(tokens)}
    config = BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=1)
    BertModel(config).save_pretrained(folder)
