from jaxrl.experiments.papers.cvar import reproduction as cvar

__all__ = ["cvar"]
