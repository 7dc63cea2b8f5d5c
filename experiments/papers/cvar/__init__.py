"""Static CVaR, with a table and with a network."""
