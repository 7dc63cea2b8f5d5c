"""SAC and TD3, and what other off-policy actor-critics take from them."""
