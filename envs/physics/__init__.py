"""MuJoCo tasks, and the engines that step them."""
