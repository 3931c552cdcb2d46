"""What a disk page's KV depends on, beyond the tokens, adapter id and cache salt that SGLang names it by."""
