"""Rate cards and keys: the adapters behind the `Pricing` and `Trust` ports."""
