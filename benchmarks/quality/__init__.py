"""How well each optimizer fine-tunes a pretrained model, as a share of what AdamW gains."""
