"""Mean flow policy optimisation."""
