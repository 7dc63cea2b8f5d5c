"""RSPG, and the other learners and solvers of mean-field games."""
