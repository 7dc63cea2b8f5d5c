"""What reproductions share: training the conditions of a comparison, and showing the results."""
