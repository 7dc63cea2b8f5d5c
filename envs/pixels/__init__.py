"""Camera observations of MuJoCo tasks."""
