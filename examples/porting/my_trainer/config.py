def load():
    return {"width": 8, "attention": "flash_attention_2"}
